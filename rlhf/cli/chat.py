"""`rlhf chat`: talk to a model, or to several side by side."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rlhf.cli.parser import add_precision, add_settings, command_parser, settings_from
from rlhf.config import SharedConfig
from rlhf.console import printable, say, working
from rlhf.errors import UserError
from rlhf.rollout.config import ReplyConfig

GREEDY = 1e-4
CUT_OFF = " [cut off]"


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub name, or a model's or a stage's folder.")
    parser.add_argument("--chat", type=bool | None, help="If false, each line is raw text. Default: as trained.")
    add_settings(parser, ReplyConfig, temperature="0 always takes the likeliest token.")
    add_precision(parser)
    options = parser.parse_args(arguments)
    options.temperature = GREEDY if options.temperature == 0 else options.temperature
    config = settings_from(options, ReplyConfig)

    from rlhf.rollout.chat import Conversation
    from rlhf.rollout.policies import PolicySet

    with working("loading"):
        policies = PolicySet(options.models, config, options.chat, SharedConfig(precision=options.precision))
        sides = [Conversation(policies, number) for number in range(len(policies.names))]
    say("/reset begins a new conversation, Ctrl-C stops a reply, and /quit or Ctrl-D ends.", "dim")
    screen = Console(markup=False, emoji=False, highlight=False)
    for line in _lines():
        before = [[] if line == "/reset" else side.messages for side in sides]
        try:
            if line != "/reset":
                (_in_columns if len(sides) > 1 and screen.is_terminal else _in_turn)(sides, line, screen)
                continue
        except UserError as error:
            say(f"error: {error}", "red")
        except KeyboardInterrupt:
            say("\n(stopped; that turn is forgotten)", "dim")
        for side, messages in zip(sides, before, strict=True):
            side.messages = messages


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "")).strip() not in ("/quit", "/exit"):
            if line.strip():
                yield "/reset" if line.strip() == "/reset" else line


def _in_turn(sides: list[Any], line: str, screen: Console) -> None:
    shown = 0

    def show(so_far: str) -> None:
        nonlocal shown
        screen.out(printable(so_far[shown:]), end="")
        shown = len(so_far)

    for side in sides:
        shown = 0
        screen.out(printable(f"{side.name}: ") if len(sides) > 1 else "", end="")
        screen.out("" if side.reply(line, show).finished else CUT_OFF, style="dim")


def _in_columns(sides: list[Any], line: str, screen: Console) -> None:
    table, cells = Table(expand=True), [Text() for _ in sides]
    for side in sides:
        table.add_column(Text(printable(side.name)), ratio=1, overflow="fold")
    table.add_row(*cells)

    def show(cell: Text, so_far: str) -> None:
        cell.plain = printable(so_far)

    with Live(table, console=screen, refresh_per_second=8):
        for side, cell in zip(sides, cells, strict=True):
            cell.append("" if side.reply(line, partial(show, cell)).finished else CUT_OFF, "dim")
