"""From hidden states to log-probabilities, a chunk at a time, so that no [N, V] tensor is kept."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.engine.shortcuts import agrees

CPU_CHUNK, GPU_CHUNK = 256, 1024  # rows in one product
CPU_ROWS = 8  # whose softmax stays in a CPU's cache
LN_2 = math.log(2)


class Vocabulary:
    """A model's output layer at a temperature. The sampler and the trainers both get their logits here."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, temperature: float) -> None:
        self.weight, self.temperature = weight.to(dtype), temperature  # [V, E]
        self.centre = self.weight.detach()[:: len(weight) // 256 + 1].mean(0)

    def raw(self, hidden: Tensor) -> Tensor:
        """Logits before the temperature, less about their mean. GPT-2's lie near -100, where bf16 has only halves."""
        hidden = hidden.to(self.weight.dtype)
        shift = hidden.detach() @ self.centre
        return torch.addmm(-shift[:, None], hidden, self.weight.t())

    def logits(self, hidden: Tensor) -> Tensor:
        return self.raw(hidden).float().div_(self.temperature)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability beside the entropy at its position, [N, 2]. Only the first has a gradient."""
        size = CPU_CHUNK if hidden.device.type == "cpu" else GPU_CHUNK
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        if self.weight.requires_grad and torch.is_grad_enabled():
            return torch.cat([checkpoint(self._plain, *chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat([self._frozen(*chunk) for chunk in chunks])

    def _plain(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return picked(self.logits(hidden), targets)

    def _frozen(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """With a frozen layer the gradient is known at once, (one-hot - p) @ weight, so nothing is computed twice."""
        with torch.no_grad():
            raw = self.raw(hidden)
            chosen, entropy = _softmax_for(raw.device, raw.dtype, raw.shape[1])(raw, targets, self.temperature)
        if hidden.requires_grad:
            with torch.no_grad():
                raw.scatter_(1, targets[:, None], chosen.expm1()[:, None].to(raw.dtype))  # p - 1, with no cancelling
                slope = (raw @ self.weight).float() / -self.temperature
            chosen = chosen + ((hidden - hidden.detach()) * slope).sum(1)  # adds 0, whose gradient is the slope
        return torch.stack([chosen, entropy], 1)


def picked(logits: Tensor, targets: Tensor) -> Tensor:
    """The same two columns from whole logits, by the textbook route."""
    log_probs = logits.log_softmax(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(1)
    return torch.stack([log_probs.gather(1, targets[:, None]).squeeze(1), entropy], 1)


def softmax_(raw: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Turn raw logits into probabilities in place, and return the targets' log-probabilities and the entropies.

    In fp32, and in base 2, whose exponential is the quicker.
    """
    bits = raw.to(torch.float32, copy=True)
    bits.sub_(bits.amax(1, keepdim=True)).mul_(1 / (temperature * LN_2))
    odds = bits.exp2()
    total = odds.sum(1)
    chosen = bits.gather(1, targets[:, None])[:, 0] * LN_2 - total.log()
    entropy = total.log() - bits.mul_(odds).sum(1) * LN_2 / total
    raw.copy_(odds.mul_(1 / total[:, None]))
    return chosen, entropy


def _by_rows(raw: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    parts = (softmax_(*rows, temperature) for rows in zip(raw.split(CPU_ROWS), targets.split(CPU_ROWS), strict=True))
    chosen, entropy = map(torch.cat, zip(*parts, strict=True))
    return chosen, entropy


def _softmax_for(device: torch.device, dtype: torch.dtype, size: int) -> Callable:
    if device.type == "cpu":
        return _by_rows
    return compiled_softmax(device, dtype, size) if device.type == "cuda" else softmax_


@cache
def compiled_softmax(device: torch.device, dtype: torch.dtype, size: int) -> Callable:
    """`softmax_` as one kernel, which reads the logits twice where the plain steps pass over them ten times."""
    fused = torch.compile(softmax_, dynamic=True, fullgraph=True)
    raw = torch.randn(9, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def results(softmax: Callable) -> list[Tensor]:
        probabilities = raw.clone()
        return [*softmax(probabilities, torch.arange(9, device=device), 0.7), probabilities]

    works = agrees(lambda: results(fused), results(softmax_), dtype, "Log-probabilities are not fused")
    return fused if works else softmax_
