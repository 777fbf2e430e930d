"""Serialise records to JSON, and write JSON Lines files atomically."""

import gzip
import io
import json
import os
from collections.abc import Iterable, Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

from rlhf.atomic import process_tag, replacing
from rlhf.data.messages import answered
from rlhf.data.records import Candidates, Comparison, Demonstration, Prompt, PromptRow, Reply
from rlhf.data.rows import Data, as_source
from rlhf.data.source import listed
from rlhf.errors import UserError


def to_json(record: Comparison | Candidates | Demonstration | PromptRow | Prompt) -> dict[str, Any]:
    """A record's stored form, without the optional keys that it does not use."""
    if isinstance(record, str | list):
        return _with_tools("prompt", record)
    if isinstance(record, PromptRow):
        return _with_tools("prompt", record.prompt)
    if isinstance(record, Demonstration):
        return _demonstration(record) | ({"cut_off": True} if record.cut_off else {})
    replies = [_reply(reply) for reply in record.replies]
    stored = _with_tools("prompt", record.prompt) | {"replies": replies}
    if isinstance(record, Comparison):
        stored["ranks"] = list(record.ranks)
        for key, default in (("annotator", None), ("id", None), ("weight", 1.0), ("margin", 0.0), ("meta", None)):
            if (value := getattr(record, key)) != default:
                stored[key] = value
    return stored


def _reply(reply: Reply) -> dict[str, Any]:
    named = {} if reply.model is None else {"model": reply.model}
    return {"text": reply.text, **named, **reply.fields} | ({"cut_off": True} if reply.cut_off else {})


def _with_tools(name: str, prompt: Prompt) -> dict[str, Any]:
    """Move the tools from the first message to a top-level key, as in TRL's and OpenAI's formats."""
    if isinstance(prompt, str) or not prompt or "tools" not in prompt[0]:
        return {name: prompt}
    first = dict(prompt[0])
    return {name: [first, *prompt[1:]], "tools": first.pop("tools")}


def _demonstration(record: Demonstration) -> dict[str, Any]:
    if isinstance(record.prompt, list):
        return _with_tools("messages", answered(record.prompt, record.whole_reply))
    return {"prompt": record.prompt, "completion": record.reply} if record.prompt else {"text": record.reply}


def to_pairs(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yield TRL's chosen/rejected row for every pair of different replies that is not a tie."""
    chat = not isinstance(comparison.prompt, str)
    for (chosen, better), (rejected, worse) in permutations(zip(comparison.replies, comparison.ranks, strict=True), 2):
        if better < worse and chosen.key != rejected.key:
            pair = _with_tools("prompt", comparison.prompt)
            for side, reply in (("chosen", chosen), ("rejected", rejected)):
                pair[side] = [reply.stored_message] if chat else reply.text
            yield pair | ({"margin": comparison.margin} if comparison.margin else {})


def write_jsonl(path: str | os.PathLike[str], rows: Iterable[dict[str, Any]], *, overwrite: bool = False) -> int:
    """Write the rows atomically and return their count. A name that ends in `.gz` is compressed."""
    check_writable(Path(path), overwrite)
    target = Path(os.path.realpath(path))  # write through a link, rather than replace it
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, process_tag(target)) as draft:
            count = _write(draft, rows, compress=os.fspath(path).lower().endswith(".gz"))
            check_writable(target, overwrite)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror or error}.") from error
    return count


def check_not_an_input(output: str | os.PathLike[str], data: Data) -> None:
    source = as_source(data)
    for path in map(os.path.expanduser, [*listed(source.path), *listed(source.join), *listed(source.labeling_config)]):
        if os.path.exists(path) and os.path.exists(output) and os.path.samefile(path, output):
            raise UserError(f"{output}: is an input, and the results need a file of their own. Choose another name.")


def check_writable(path: Path, overwrite: bool) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path}: is a folder or a device. Name a file to write.")
    if os.path.exists(path) and not overwrite:
        raise UserError(f"{path}: already exists. Choose another name, or replace it with --overwrite.")


def _write(path: Path, rows: Iterable[dict[str, Any]], compress: bool) -> int:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    count = 0
    with open(path, "wb") as file:
        stream: io.BufferedIOBase = gzip.GzipFile("", "wb", 6, file, mtime=0) if compress else file
        for row in rows:
            # A lone surrogate in `meta` is written back as the JSON escape that it was read from.
            stream.write(f"{encode(row)}\n".encode(errors="backslashreplace"))
            count += 1
        if compress:
            stream.close()
    return count
