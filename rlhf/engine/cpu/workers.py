"""Running two micro-batches at a time on a CPU, each in a worker with half of the threads.

Much of the work between large matrix multiplications is single-threaded, so two workers keep the cores busier than one.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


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
