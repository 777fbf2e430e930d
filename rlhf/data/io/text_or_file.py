"""A setting that is given as text or as a file's name: a judge's criteria, or a system prompt."""

import os
import re
from pathlib import Path

from rlhf.errors import UserError

LIKE_A_FILE = re.compile(r"(?:~|\.{1,2}|/\S+)/[^\n]*|\S+\.[A-Za-z]{2,8}")  # but not "/no_think"


def text_or_file(given: str, setting: str, folder: Path | None = None) -> str:
    """A missing file is an error, because a mistyped file name would otherwise be used silently as the text."""
    path = (folder or Path()) / os.path.expanduser(given)
    try:
        is_file = os.path.isfile(path) or LIKE_A_FILE.fullmatch(given)
        text = path.read_text(encoding="utf-8-sig") if is_file else given
    except OSError as error:
        raise UserError(f"{setting} {given}: cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{setting} {given}: this is not UTF-8 text. Save it as plain UTF-8.") from error
    if not text.strip():
        raise UserError(f"{setting} {given!r} is empty.")
    return text.strip() if is_file else text
