"""Running two micro-batches at a time on a CPU, each in a worker with half of the threads.

Much of the work between large matrix multiplications is single-threaded, so two workers keep the cores busier than one.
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
    """Return `then(work(batch))` for each batch. `then` runs in batch order, so that results are deterministic."""
    if min(workers, len(batches)) < 2:
        return [then(work(batch)) for batch in batches]
    threads = torch.get_num_threads()
    inference, grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run(batch: T) -> R:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad_enabled):  # these modes are thread-local
            return work(batch)

    torch.set_num_threads(threads // workers)
    pool = ThreadPoolExecutor(workers, initializer=torch.get_num_threads)  # this call applies the thread count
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
    """Accumulate the gradients of `scale * losses(batch)[0]`. Returns each batch's loss and metrics, detached."""

    def work(batch: T) -> tuple[Tensor, Sequence[Tensor | None]]:
        outputs = losses(batch)
        if outputs.requires_grad and workers > 1:
            return outputs.detach(), torch.autograd.grad(outputs[0] * scale, parameters, allow_unused=True)
        if outputs.requires_grad:
            (outputs[0] * scale).backward()
        return outputs.detach(), ()

    def accumulate(result: tuple[Tensor, Sequence[Tensor | None]]) -> Tensor:
        pairs = [(p, gradient) for p, gradient in zip(parameters, result[1], strict=False) if gradient is not None]
        for parameter, _ in pairs:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if pairs:  # one call, because each call has to take the GIL back from the workers
            torch._foreach_add_([p.grad for p, _ in pairs], [gradient for _, gradient in pairs])  # type: ignore[misc]
        return result[0]

    return run_concurrently(workers, work, batches, accumulate)
