"""Replaying a decode step as a CUDA graph, which avoids launching its many small kernels one by one from Python."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.engine.self_check import matches_plain


def capture_if_correct(step: Callable[[], None], state: Sequence[Tensor], result: Tensor) -> Callable[[], None] | None:
    """Run one step and capture it. Returns the graph's replay function if it reproduces `result`, or else None.

    `state` holds the tensors that a step both reads and writes, so restoring them lets the same step run again.
    """
    before = [tensor.clone() for tensor in state]
    step()  # which also warms up the kernels
    after, replay = [tensor.clone() for tensor in (*state, result)], step

    def capture_and_replay() -> list[Tensor]:
        nonlocal replay
        replay = capture(step)
        result.zero_()
        _restore(state, before)
        replay()
        return [result, state[0]]

    works = matches_plain(capture_and_replay, [after[-1], after[0]], result.dtype, "Decoding does not use a CUDA graph")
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
