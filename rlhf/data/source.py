"""Where data is and how to read it: a recipe's `data`, and the flags of `rlhf import`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataSource:
    """A file, several files or a Hub data set.

    Args:
        path: A file, a list of files, or the name of a Hub data set.
        name: The Hub data set's configuration.
        split: The Hub data set's split.
        chat: Whether a plain question is a chat prompt. If false, it is raw text to continue.
    """

    path: str | list[str]
    name: str | None = None
    split: str = "train"
    chat: bool = True
