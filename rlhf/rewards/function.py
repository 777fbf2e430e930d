"""Python functions as rewards, given directly or named in a recipe."""

import asyncio
import importlib
import importlib.util
import inspect
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from rlhf.errors import UserError

type RewardFunction = Callable[..., Sequence[float]]  # of prompts, replies and any columns


def load_function(reference: str) -> RewardFunction:
    """The function that FILE.py:NAME or MODULE:NAME refers to."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise UserError(f"a function is named as FILE.py:NAME or MODULE:NAME, not {reference!r}.")
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"the function's file {place} does not exist.")
    try:
        module = _run_file(Path(place).resolve()) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise UserError(f"cannot import {place}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{place} has no function {name}.")
    return function


def _run_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"rlhf_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    # From its text: cached bytecode is known by size and second, and would hide a quick edit.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    linecache.checkcache(str(path))
    return module


def name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def call_user_function(function: Any, title: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Its result, awaited if it is a coroutine. Its failure becomes a one-line error."""
    try:
        result = function(*arguments, **keywords)
        return asyncio.run_coroutine_threadsafe(result, _loop()).result() if inspect.iscoroutine(result) else result
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{title} failed at {frame.filename}:{frame.lineno}: {type(error).__name__}: {error}"
        ) from error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all `async def` functions, since their clients stay bound to it. A notebook's own is already running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def source_of(function: Any) -> str:
    """What is compared to tell whether a function has changed between runs: its text, where Python has that."""
    if isinstance(function, partial):
        return source_of(function.func) + re.sub(r" at 0x\w+", "", repr((function.args, function.keywords)))
    named = function if inspect.isroutine(function) else type(function)
    try:
        return inspect.getsource(named)
    except (OSError, TypeError):
        return named.__qualname__
