"""The argument parser that every command starts from."""

from typing import NoReturn

from jsonargparse import ArgumentParser

from rlhf.cli import COMMANDS
from rlhf.errors import UserError


class Parser(ArgumentParser):
    """Reports a mistake in a line, where argparse would print the whole usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.") from ex


def command_parser(name: str) -> Parser:
    return Parser(prog=f"rlhf {name}", description=COMMANDS[name][1])
