"""The argument parser that every command starts from."""

import typing
from collections.abc import Collection
from dataclasses import MISSING, fields
from typing import Any, NoReturn

import docstring_parser
from jsonargparse import ArgumentParser

from rlhf.cli import COMMANDS
from rlhf.errors import UserError


class Parser(ArgumentParser):
    """Reports a mistake in a line, where argparse would print the whole usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.") from ex


def command_parser(name: str) -> Parser:
    return Parser(prog=f"rlhf {name}", description=COMMANDS[name][1])


def add_settings(parser: Parser, settings: Any, only: Collection[str] | None = None, **more_help: str) -> None:
    """A flag for each optional field of a dataclass. Lists are words after the flag, and text stays as typed."""
    helps = {param.arg_name: param.description for param in docstring_parser.parse(settings.__doc__).params}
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
        parser.add_argument(f"--{field.name.replace('_', '-')}", help=words.strip(), **how)


def settings_from(options: Any, settings: Any) -> Any:
    return settings(**{field.name: options[field.name] for field in fields(settings)})
