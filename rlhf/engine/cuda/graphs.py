"""Replaying a step as a CUDA graph, which saves launching each of its thousand small kernels from Python."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.engine.self_check import matches_plain


def replayed(step: Callable[[], None], state: Sequence[Tensor], result: Tensor) -> Callable[[], None] | None:
    """Take one step, and return the graph's replay if that step gave the same `result` through it.

    `state` is what a step both reads and changes, so that putting it back makes the step repeat.
    """
    before = [each.clone() for each in state]
    step()  # which also warms up the kernels
    after, replay = [each.clone() for each in (*state, result)], step

    def again() -> list[Tensor]:
        nonlocal replay
        replay = capture(step)
        result.zero_()
        _restore(state, before)
        replay()
        return [result, state[0]]

    works = matches_plain(again, [after[-1], after[0]], result.dtype, "Decoding does not use a CUDA graph")
    if not works:
        _restore(state, before)
        step()
    return replay if works else None


def capture(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # other ranks' watchdog threads may call CUDA
        step()
    return graph.replay


def _restore(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
