"""The argument parser that the commands start from, and the flags that several of them share."""

import typing
from collections.abc import Collection
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
from jsonargparse import ArgumentParser

from rlhf.cli import COMMANDS
from rlhf.config import Precision
from rlhf.data.io.text_or_file import text_or_file
from rlhf.data.source import DataSource
from rlhf.data.write import check_not_an_input, check_writable
from rlhf.errors import UserError
from rlhf.rewards.config import Reward, ScoreConfig, spelled_out
from rlhf.rollout.config import ReplyConfig

SCORER_HELP = (
    "A reward model, classifier or language model, by Hub name or folder; a function, as FILE.py:NAME; "
    "or the URL of an OpenAI-compatible endpoint."
)
READING = ("name", "split", "data_dir", "encoding", "sheet", "prompt", "skip_malformed")


class Parser(ArgumentParser):
    """Reports a mistake in a line, where argparse would print the whole usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.") from ex


def command_parser(name: str) -> Parser:
    return Parser(prog=f"rlhf {name}", description=COMMANDS[name][1])


def add_settings(
    parser: Parser, settings: Any, only: Collection[str] | None = None, prefix: str = "", **more_help: str
) -> None:
    """A flag for each optional field of a dataclass. Lists are words after the flag, and text stays as typed."""
    documented = (docstring_parser.parse_from_object(kind).params for kind in settings.__mro__ if is_dataclass(kind))
    helps = {param.arg_name: param.description for params in documented for param in params}
    for field in fields(settings):
        if field.default is MISSING or (only is not None and field.name not in only):
            continue
        how: dict[str, Any] = {"default": field.default}
        kinds = typing.get_args(field.type) or (field.type,)
        if field.type is bool:
            how |= {"type": bool} if field.default else {"action": "store_true"}
        elif any(typing.get_origin(kind) is list for kind in kinds):
            how |= {"nargs": "+"}
        elif str not in kinds:
            how |= {"type": field.type}
        words = f"{helps[field.name]} {more_help.get(field.name, '')}"
        parser.add_argument(f"--{(prefix + field.name).replace('_', '-')}", help=words.strip(), **how)


def settings_from(options: Any, settings: Any, prefix: str = "") -> Any:
    given = {field.name: options[prefix + field.name] for field in fields(settings)}
    if issubclass(settings, ReplyConfig) and given["system"]:
        given["system"] = text_or_file(given["system"], "--system")
    return settings(**given)


def add_precision(parser: Parser) -> None:
    words = "What the models compute in. auto is bf16 where the hardware has it."
    parser.add_argument("--precision", choices=typing.get_args(Precision), default="auto", help=words)


def add_sampling(parser: Parser, settings: Any, reward_purpose: str) -> None:
    """The flags of the commands that sample replies to a file of prompts."""
    parser.add_argument("--prompts", required=True, help="A file or Hub data set of prompts, Q&A or comparisons.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    add_settings(parser, DataSource, READING)
    add_settings(parser, settings)
    words = f"A reward model, a classifier or FILE.py:NAME, {reward_purpose}. Repeat it for an ensemble of models."
    parser.add_argument("--reward", action="append", metavar="MODEL", help=words)
    parser.add_argument("--reward-combine", choices=("mean", "worst"), default="mean", help="An ensemble's scores.")
    add_settings(parser, ScoreConfig, prefix="reward_")
    add_precision(parser)


def prompts_from(options: Any) -> DataSource:
    return DataSource(options.prompts, **{setting: options[setting] for setting in READING})


def rewards_from(options: Any) -> list[Reward]:
    names, scoring = options.reward or [], settings_from(options, ScoreConfig, "reward_")
    settings = asdict(scoring) | {"combine": options.reward_combine}
    defaults = asdict(ScoreConfig()) | {"combine": "mean"}
    if not names and (given := [name for name in settings if settings[name] != defaults[name]]):
        raise UserError(f"--reward-{given[0].replace('_', '-')} is an option of --reward, which is not given.")
    if len(names) == 1 and options.reward_combine != "mean":
        raise UserError("--reward-combine is for an ensemble: repeat --reward, or leave it out.")
    if len(names) > 1:
        return [Reward(ensemble=names, **settings)]
    return [Reward(**spelled_out(name) | settings) for name in names]


def output_from(options: Any, source: DataSource) -> Path:
    """`--output`, checked before any work is done."""
    output = Path(options.output).expanduser()
    check_not_an_input(output, source)
    check_writable(output, options.overwrite)
    return output
