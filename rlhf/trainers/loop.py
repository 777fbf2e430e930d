"""The training loop that every stage shares: steps, their metrics, checkpoints and resuming."""

import copy
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor

from rlhf.console import progress, say
from rlhf.engine.optimizer import Optimizer
from rlhf.errors import UserError
from rlhf.runs.checkpoints import Checkpoint, read_checkpoint
from rlhf.runs.writer import StageWriter
from rlhf.trainers.selection import CheckpointSelector

EVALUATION_STREAM = 1  # keeps an evaluation's random numbers apart from the step's
RESUMES = "{}: saved at step {}. The same command resumes from there."


def shuffled(size: int, seed: int, start: int, length: int) -> list[int]:
    """A slice of an endless stream of shuffled epochs. It depends on no state, so a resumed run sees the same."""
    return [int(_epoch(size, seed, at // size)[at % size]) for at in range(start, start + length)]


@lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass
class TrainingLoop:
    """`state`, in JSON values, and `cache` are the trainer's, the same on all ranks. They are restored in place."""

    stage: StageWriter
    optimizer: Optimizer
    steps: int
    state: dict[str, Any]
    cache: dict[str, Tensor] = field(default_factory=dict)
    selector: CheckpointSelector | None = None

    def run(self, take_step: Callable[[int], dict[str, float]], shown: Sequence[str]) -> None:
        """Take the steps that are left. The progress bar shows the metrics named in `shown`."""
        dist, selector, name = self.optimizer.dist, self.selector, self.stage.name
        first, pending_metrics = self._resume()
        with progress(name, self.steps - first) as advance, _postponed_signals() as received_signal:
            self._reseed(first, EVALUATION_STREAM)
            if selector:
                selector.after_step(first, pending_metrics)
            for step in range(first + 1, self.steps + 1):
                if selector and selector.stopped:
                    break
                start = time.perf_counter()
                self._reseed(step)
                with self._saving_on_error(step - 1, first, {}):
                    metrics = take_step(step - 1)
                self.stage.log_metrics("metrics", {"step": step, "seconds": time.perf_counter() - start, **metrics})
                if selector:
                    self._reseed(step, EVALUATION_STREAM)
                    with self._saving_on_error(step, first, metrics):
                        selector.after_step(step, metrics)
                ending = dist.all_reduce_max(received_signal()) or step == self.steps or (selector and selector.stopped)
                if ending or step % self.optimizer.config.save_every == 0:
                    self._save(step, self.state, {})
                    if number := dist.all_reduce_max(received_signal()):
                        say(RESUMES.format(name, step))
                        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
                advance("  ".join(f"{key} {metrics[key]:.2f}" for key in shown))
        self._reseed(self.steps + 1)

    def _reseed(self, step: int, *purpose: int) -> None:
        """Only users' reward functions use the global generators, whose state thus follows from the step."""
        seed = [self.optimizer.config.seed, step, self.optimizer.dist.rank, *purpose]
        set_seed(int(np.random.default_rng(seed).integers(2**32)))

    @contextmanager
    def _saving_on_error(self, done: int, first: int, pending_metrics: dict[str, float]) -> Iterator[None]:
        """A failure that has changed no weight, such as a reward's, keeps the steps before it."""
        steps_taken, state = dict(self.optimizer.steps_taken), copy.deepcopy(self.state)
        try:
            yield
        except UserError as error:
            unchanged = self.optimizer.steps_taken == steps_taken
            if done > first and unchanged and self.optimizer.dist.raised_on_every_process(error):
                self._save(done, state, pending_metrics)
                say(RESUMES.format(self.stage.name, done))
            raise

    def _save(self, step: int, state: dict[str, Any], pending_metrics: dict[str, float]) -> None:
        checkpoint = Checkpoint(
            step=step,
            steps=self.steps,
            weights_and_adam=_arrays(self.optimizer.state()),
            state=state,
            cache=_arrays(self.cache),
            selector_state=self.selector.state if self.selector else {},
            best_weights=_arrays(self.selector.best_weights if self.selector else {}),
            pending_metrics=pending_metrics,
            log_sizes={},  # the writer measures them
        )
        self.stage.save_checkpoint(checkpoint)

    def _resume(self) -> tuple[int, dict[str, float]]:
        """The steps that are done, and the last one's metrics if the selector has not seen them."""
        stage, optimizer = self.stage, self.optimizer
        if not (path := optimizer.dist.on_main_process(stage.checkpoints.find)):
            stage.truncate_logs({})
            return 0, {}
        checkpoint = read_checkpoint(path, list(optimizer.named))
        optimizer.restore(_tensors(checkpoint.weights_and_adam))
        self.state.update(checkpoint.state)
        for key, tensor in self.cache.items():
            tensor.copy_(torch.from_numpy(checkpoint.cache[key]))
        if self.selector:
            self.selector.restore(checkpoint.selector_state, _tensors(checkpoint.best_weights))
        stage.truncate_logs(checkpoint.log_sizes)
        say(f"{stage.name}: resuming from step {checkpoint.step}.")
        if checkpoint.steps != self.steps:
            say(
                f"{stage.name}: extended from {checkpoint.steps} steps to {self.steps}. From here the learning rate is "
                f"that of a {self.steps}-step run's {optimizer.config.schedule} schedule, beginning at "
                f"{optimizer.learning_rate(next(iter(optimizer.groups))):.3g}."
            )
        return checkpoint.step, checkpoint.pending_metrics


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {key: tensor.numpy() for key, tensor in tensors.items()}


def _tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


@contextmanager
def _postponed_signals() -> Iterator[Callable[[], int]]:
    """Postpone SIGTERM and the first Ctrl-C. Call the result for the signal that has come, or 0."""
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
