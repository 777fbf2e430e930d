"""Terminal output. Messages and progress bars go to standard error, from the main process only."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

# Markup and emoji codes are off, so that users' text is printed literally.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")

LOG_LINES = 10


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


@cache
def say_once(message: str) -> None:
    """Print a message once per command, or once per process when called from Python."""
    say(message, "dim")


def show(result: str) -> None:
    """Print a command's result to standard output."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(result).encode(encoding, "replace").decode(encoding), flush=True)


def working(message: str) -> AbstractContextManager:
    """Show a spinner on a terminal, for work that has no steps to count."""
    return console.status(Text(message), refresh_per_second=2)


def printable(text: str) -> str:
    """Replace control characters, other than newline and tab, so that text cannot send escape codes to a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Show a progress bar, or a few lines if not on a terminal. Call the yielded function after each step."""
    bar = Progress(
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=1,
        speed_estimate_period=600,
    )
    with bar:
        bar.add_task("", total=total, title=printable(title))
        task = bar.tasks[0]

        def advance(status: str) -> None:
            bar.update(task.id, advance=1, description=status)
            done = int(task.completed)
            if bar.disable and done * LOG_LINES // total > (done - 1) * LOG_LINES // total:
                left = round((task.elapsed or 0) * (total - done) / done)
                say(f"{title} {done}/{total}  {left // 60}:{left % 60:02} left  {status}")

        yield advance
