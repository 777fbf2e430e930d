"""From hidden states to log-probabilities, a chunk at a time, so that no [N, V] tensor is kept."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf.engine.self_check import matches_plain

CPU_CHUNK, GPU_CHUNK = 256, 1024  # rows in one product
CPU_ROWS = 8  # whose softmax stays in a CPU's cache
SMALL, HUGE = 2.0**-10, 2.0**14
LN_2 = math.log(2)


class LogitTransform(NamedTuple):
    """logits = softcap * tanh(head(hidden * inner_scale) * scale / softcap), or without the tanh."""

    inner_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def measured(cls, core: Any, ids: Tensor) -> "LogitTransform":
        """From what the model makes of a small and of a huge output of its head. No config names these alike."""
        seen = []

        def known_outputs(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            seen.append(inputs[0].float().norm())
            probe = torch.full_like(output, SMALL, dtype=torch.float32)
            probe[..., 1] = HUGE
            return probe

        hidden = core.base_model(input_ids=ids, use_cache=False).last_hidden_state
        with core.get_output_embeddings().register_forward_hook(known_outputs):
            small, huge = core(input_ids=ids, use_cache=False).logits[0, -1, :2].tolist()
        scale, inner_scale = small / SMALL, (seen[0] / hidden.float().norm()).item()
        return cls(
            1.0 if abs(inner_scale - 1) < 0.01 else inner_scale, scale, huge if huge < scale * HUGE / 2 else None
        )


class LMHead:
    """A model's output layer at a temperature. The sampler and the trainers both get their logits here."""

    def __init__(self, head: Any, dtype: torch.dtype, temperature: float, rule: LogitTransform | None = None) -> None:
        self.head, self.temperature, self.rule = head, temperature, rule or LogitTransform()
        self.weight = head.weight.to(dtype)  # [V, E]
        self.centre = self.weight.detach()[:: len(self.weight) // 256 + 1].mean(0)
        # Whether the logits are one product with that weight. A bias or an adapter needs the layer's own forward pass.
        more = any("bias" in key or "lora_" in key for key, _ in head.named_parameters())
        self.linear = not (more or self.rule.softcap)

    def raw(self, hidden: Tensor) -> Tensor:
        """Logits before the temperature."""
        inner_scale, scale, softcap = self.rule
        if self.linear:
            return self._product(self._scaled(hidden))
        with torch.autocast(hidden.device.type, self.weight.dtype, enabled=self.weight.dtype != torch.float32):
            logits = self.head(hidden * inner_scale).float() * scale
        return softcap * (logits / softcap).tanh() if softcap else logits

    def _scaled(self, hidden: Tensor) -> Tensor:
        factor = self.rule.inner_scale * self.rule.scale
        return hidden if factor == 1 else hidden * factor

    def _product(self, hidden: Tensor) -> Tensor:
        """Less about the logits' mean. GPT-2's lie near -100, where bf16 has only halves."""
        hidden = hidden.to(self.weight.dtype)
        shift = hidden.detach() @ self.centre
        return torch.addmm(-shift[:, None], hidden, self.weight.t())

    def logits(self, hidden: Tensor) -> Tensor:
        return self.raw(hidden).float() / self.temperature

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability beside the entropy at its position, [N, 2]. Only the first has a gradient."""
        size = CPU_CHUNK if hidden.device.type == "cpu" else GPU_CHUNK
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        if (self.weight.requires_grad or not self.linear) and torch.is_grad_enabled():
            return torch.cat([checkpoint(self._plain, *chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat([self._frozen(*chunk) for chunk in chunks])

    def _plain(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return picked(self.logits(hidden), targets)

    def _frozen(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """With a frozen layer the gradient is known at once, (one-hot - p) @ weight, so nothing is computed twice."""
        with torch.no_grad():
            raw = self.raw(hidden)
            chosen, entropy = _softmax_for(raw.device, raw.dtype, raw.shape[1])(raw, targets, self.temperature)
        if hidden.requires_grad and torch.is_grad_enabled():
            hidden = self._scaled(hidden)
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

    works = matches_plain(lambda: results(fused), results(softmax_), dtype, "Log-probabilities are not fused")
    return fused if works else softmax_
