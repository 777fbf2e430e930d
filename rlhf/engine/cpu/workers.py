"""Running a CPU's micro-batches two at a time, each on half of its threads.

Between a pass's large products lies much work that no second thread helps with. Two passes fill each other's gaps.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn


def cpu_workers(device: torch.device) -> int:
    return 2 if device.type == "cpu" and torch.get_num_threads() % 2 == 0 else 1


def run_concurrently[T, R](
    workers: int, work: Callable[[T], R], batches: Sequence[T], then: Callable[[R], Any] = lambda r: r
) -> list:
    """`then(work(batch))` for each. `then` runs in the batches' order, so timing never changes a result."""
    if min(workers, len(batches)) < 2:
        return [then(work(batch)) for batch in batches]
    threads, inferring, training = torch.get_num_threads(), torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run(batch: T) -> R:
        with torch.inference_mode(inferring), torch.set_grad_enabled(training):  # each thread has its own modes
            return work(batch)

    torch.set_num_threads(threads // workers)
    pool = ThreadPoolExecutor(workers, initializer=torch.get_num_threads)  # a new thread takes the count when it asks
    try:
        return [then(result) for result in pool.map(run, batches)]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def backward[T](
    workers: int,
    losses: Callable[[T], Tensor],
    batches: Sequence[T],
    parameters: Sequence[nn.Parameter],
    scale: float = 1.0,
) -> list[Tensor]:
    """`losses(batch)` is a loss followed by any other figures. Add `scale` times its gradients; return the figures."""

    def work(batch: T) -> tuple[Tensor, Sequence[Tensor | None]]:
        figures = losses(batch)
        if figures.requires_grad and workers > 1:
            return figures.detach(), torch.autograd.grad(figures[0] * scale, parameters, allow_unused=True)
        if figures.requires_grad:
            (figures[0] * scale).backward()
        return figures.detach(), ()

    def add(result: tuple[Tensor, Sequence[Tensor | None]]) -> Tensor:
        pairs = [(p, gradient) for p, gradient in zip(parameters, result[1], strict=False) if gradient is not None]
        for parameter, _ in pairs:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if pairs:  # in one call, since each would have to win the interpreter back from the lanes
            torch._foreach_add_([p.grad for p, _ in pairs], [gradient for _, gradient in pairs])  # type: ignore[misc]
        return result[0]

    return run_concurrently(workers, work, batches, add)
