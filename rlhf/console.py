"""What the person at the terminal sees. Messages and progress go to standard error, from the first rank only."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

# Markup and emoji codes are off, so that users' text stays text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")

LINES_IN_A_LOG = 10


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


@cache
def say_once(message: str) -> None:
    """Once a command; from Python, once a process."""
    say(message, "dim")


def show(result: str) -> None:
    """Print a command's result, on standard output."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(result).encode(encoding, "replace").decode(encoding), flush=True)


def working(message: str) -> AbstractContextManager:
    """A spinner, on a terminal, for work that has no steps to count."""
    return console.status(Text(message), refresh_per_second=2)


def printable(text: str) -> str:
    """Text without the control characters that would steer a terminal."""
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else "\ufffd" for c in text)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """A bar with the time left; call the result with a status after each step. A log gets a few lines instead."""
    columns = (
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = Progress(
        *columns,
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
            if bar.disable and done * LINES_IN_A_LOG // total > (done - 1) * LINES_IN_A_LOG // total:
                left = round((task.elapsed or 0) * (total - done) / done)
                say(f"{title} {done}/{total}  {left // 60}:{left % 60:02} left  {status}")

        yield advance
