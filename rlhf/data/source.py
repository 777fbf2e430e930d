"""Where data is and how to read it: a recipe's `data`, and the flags of `rlhf import`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rlhf.errors import UserError

FILE_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet")
UNREAD_FILE_TYPES = (".xls", ".ods", ".numbers", ".zip", ".xml", ".yaml", ".yml", ".arrow", ".bz2", ".xz", ".zst")

# The settings that say what a file's columns mean. A format rejects those that it does not use.
COLUMN_SETTINGS = (
    *("prompt", "system", "reply", "replies", "chosen", "rejected"),
    *("winner", "scores", "ranks", "models", "annotator", "group"),
)
NO_FEEDBACK = "none"


@dataclass(frozen=True)
class DataSource:
    """A file, several files or a Hub data set.

    Args:
        path: A file, a list of files, or the name of a Hub data set.
        name: The Hub data set's configuration.
        split: The Hub data set's split.
        chat: Whether a string as the prompt is a question, or else raw text to continue. Default: a question, but raw
            text in our own records.
        data_dir: The Hub data set's folder, such as harmless-base.
        format: The layout of the labels. By default it is recognised by its fields.
        encoding: The encoding of text files, such as cp1252 or utf-16.
        sheet: The sheet of a workbook that has several tables.
        prompt: The prompt's column. Several are joined with a blank line. Dots reach into JSON: info.post.
        system: The column of system prompts.
        reply: The column of answers, or of replies where each has a row of its own.
        replies: The columns of the replies that were compared.
        winner: The column that says which reply won. Several columns are several votes.
        winner_values: The winner column's value for each reply, in order, then its values for a tie.
        scores: A column of scores for each reply. The highest wins.
        ranks: A column of ranks for each reply. The lowest wins.
        models: A column for each reply, naming the model that wrote it.
        annotator: The column that names who voted.
        group: Where each reply has a row of its own, the column that says which rows were judged together.
        labeling_config: Label Studio's labelling XML, which says which field was shown where.
        join: A second file with more columns for each row, such as the texts of a battle log.
        join_on: The column that matches the rows of the two files.
        skip_malformed: Count and skip malformed rows, which otherwise are an error.
        chosen: The columns of right answers, each of which beats every wrong one.
        rejected: The columns of wrong answers.
        separator: What stands between several right or wrong answers in one cell, such as ; or \\n.
        pairs: Which two replies each of a row's votes is on: all (1-2, 1-3, ..., 2-3, ...), or a list such as 1-2 3-4.
        feedback: The column that marks a demonstration as good or bad, or none to imitate every row. Default: label,
            thumbs and the like.
    """

    path: str | list[str]
    name: str | None = None
    split: str = "train"
    chat: bool | None = None
    data_dir: str | None = None
    format: str | None = None
    encoding: str = "utf-8"
    sheet: str | int | None = None
    prompt: str | list[str] | None = None
    system: str | None = None
    reply: str | None = None
    replies: list[str] | None = None
    winner: str | list[str] | None = None
    winner_values: list[str | int | float | bool] | None = None
    scores: str | list[str] | None = None
    ranks: str | list[str] | None = None
    models: str | list[str] | None = None
    annotator: str | None = None
    group: str | None = None
    labeling_config: str | None = None
    join: str | None = None
    join_on: str = "id"
    skip_malformed: bool = False
    chosen: str | list[str] | None = None
    rejected: str | list[str] | None = None
    separator: str | None = None
    pairs: str | list[str] | None = None
    feedback: str | None = None

    @property
    def is_chat(self) -> bool:
        return self.chat is not False


def source_from(settings: Mapping[str, Any]) -> DataSource:
    """Build a `DataSource` from a dict, with a clear error for an unknown or missing key."""
    keys = [field.name for field in fields(DataSource)]
    if unknown := [key for key in settings if key not in keys]:
        raise UserError(f"data has no setting {unknown[0]!r}. Its settings are {', '.join(keys)}.")
    if "path" not in settings:
        raise UserError("data needs a `path`: a file, a list of files or a Hub data set.")
    return DataSource(**settings)


def listed(value: Any) -> list[Any]:
    """A setting that takes one value or several, as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def flag(setting: str) -> str:
    """Name a setting in an error message both ways, since it may come from the command line or from a recipe."""
    return f"--{setting.replace('_', '-')} (in a recipe's data, `{setting}:`)"


def has_file_type(path: str) -> bool:
    return path.lower().endswith((*FILE_TYPES, *UNREAD_FILE_TYPES, ".gz"))


def is_hub_name(path: str, folder: str | os.PathLike[str] = ".") -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) is not None
    return shaped and not has_file_type(path) and not os.path.exists(Path(folder, path))
