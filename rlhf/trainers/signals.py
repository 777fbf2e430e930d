"""Postponing Ctrl-C and SIGTERM until a step has ended and is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.console import say


@contextmanager
def postponed() -> Iterator[Callable[[], int]]:
    """Call the result for the signal that has come, or 0. A second Ctrl-C is not postponed."""
    received = 0

    def note(number: int, frame: Any) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number
        if number == signal.SIGINT:
            say("Stopping when this step is saved. Press Ctrl-C again to stop now.", "yellow")

    # Only the main thread may handle signals, and one that is ignored, as under nohup, stays so.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {n: signal.signal(n, note) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield lambda: received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
