"""Log-probabilities from hidden states, computed in chunks so that the full [N, V] logits are never in memory."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf.engine.self_check import matches_plain

CPU_CHUNK, GPU_CHUNK = 256, 1024  # rows per matrix multiplication
CPU_ROWS = 8  # rows per softmax, few enough to stay in the CPU's cache
SMALL, HUGE = 2.0**-10, 2.0**14
LN_2 = math.log(2)


class LogitTransform(NamedTuple):
    """logits = softcap * tanh(head(hidden * inner_scale) * scale / softcap), or without the tanh."""

    inner_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def measured(cls, core: Any, ids: Tensor) -> "LogitTransform":
        """Infer the transform by injecting a small and a huge LM head output. Configs name these inconsistently."""
        input_norms = []

        def inject_outputs(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            input_norms.append(inputs[0].float().norm())
            probe = torch.full_like(output, SMALL, dtype=torch.float32)
            probe[..., 1] = HUGE
            return probe

        hidden = core.base_model(input_ids=ids, use_cache=False).last_hidden_state
        with core.get_output_embeddings().register_forward_hook(inject_outputs):
            small, huge = core(input_ids=ids, use_cache=False).logits[0, -1, :2].tolist()
        scale, inner_scale = small / SMALL, (input_norms[0] / hidden.float().norm()).item()
        softcap = huge if huge < scale * HUGE / 2 else None
        return cls(1.0 if abs(inner_scale - 1) < 0.01 else inner_scale, scale, softcap)


class LMHead:
    """A model's output layer with a temperature. The sampler and the trainers both compute their logits with it."""

    def __init__(
        self, head: Any, dtype: torch.dtype, temperature: float, transform: LogitTransform | None = None
    ) -> None:
        self.head, self.temperature, self.transform = head, temperature, transform or LogitTransform()
        self.weight = head.weight.to(dtype)  # [V, E]
        self.mean_weight = self.weight.detach()[:: len(self.weight) // 256 + 1].mean(0)
        # With a bias, an adapter or a soft cap, the logits are more than one matmul with the weight.
        has_extras = any("bias" in key or "lora_" in key for key, _ in head.named_parameters())
        self.is_linear = not (has_extras or self.transform.softcap)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        """Logits before the temperature."""
        inner_scale, scale, softcap = self.transform
        if self.is_linear:
            return self._centred_logits(self._scaled(hidden))
        with torch.autocast(hidden.device.type, self.weight.dtype, enabled=self.weight.dtype != torch.float32):
            logits = self.head(hidden * inner_scale).float() * scale
        return softcap * (logits / softcap).tanh() if softcap else logits

    def _scaled(self, hidden: Tensor) -> Tensor:
        factor = self.transform.inner_scale * self.transform.scale
        return hidden if factor == 1 else hidden * factor

    def _centred_logits(self, hidden: Tensor) -> Tensor:
        """The logits minus roughly their mean. GPT-2's are near -100, where bf16's resolution is only 0.5."""
        hidden = hidden.to(self.weight.dtype)
        shift = hidden.detach() @ self.mean_weight
        return torch.addmm(-shift[:, None], hidden, self.weight.t())

    def logits(self, hidden: Tensor) -> Tensor:
        return self.raw_logits(hidden).float() / self.temperature

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[N, 2]: each target's log-probability, and the entropy at its position. The entropy has no gradient."""
        size = CPU_CHUNK if hidden.device.type == "cpu" else GPU_CHUNK
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        if (self.weight.requires_grad or not self.is_linear) and torch.is_grad_enabled():
            return torch.cat([checkpoint(self._log_probs_by_autograd, *chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat([self._log_probs_with_frozen_head(*chunk) for chunk in chunks])

    def _log_probs_by_autograd(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return log_probs_and_entropy(self.logits(hidden), targets)

    def _log_probs_with_frozen_head(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """For a frozen head the gradient is (one_hot - p) @ weight, so the logits need not be recomputed."""
        with torch.no_grad():
            raw = self.raw_logits(hidden)
            log_probs, entropy = _softmax_for(raw.device, raw.dtype, raw.shape[1])(raw, targets, self.temperature)
        if hidden.requires_grad and torch.is_grad_enabled():
            hidden = self._scaled(hidden)
            with torch.no_grad():
                raw.scatter_(1, targets[:, None], log_probs.expm1()[:, None].to(raw.dtype))  # p - 1, computed stably
                grad = (raw @ self.weight).float() / -self.temperature
            log_probs = log_probs + ((hidden - hidden.detach()) * grad).sum(1)  # adds 0, but attaches `grad`
        return torch.stack([log_probs, entropy], 1)


def log_probs_and_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The same result as `LMHead.log_probs`, from full logits with an ordinary log-softmax."""
    log_probs = logits.log_softmax(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(1)
    return torch.stack([log_probs.gather(1, targets[:, None]).squeeze(1), entropy], 1)


def softmax_(raw: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Turn raw logits into probabilities in place, and return the targets' log-probabilities and the entropies.

    It computes in fp32 and in base 2, because exp2 is faster than exp.
    """
    scaled = raw.to(torch.float32, copy=True)
    scaled.sub_(scaled.amax(1, keepdim=True)).mul_(1 / (temperature * LN_2))
    exps = scaled.exp2()
    total = exps.sum(1)
    log_probs = scaled.gather(1, targets[:, None])[:, 0] * LN_2 - total.log()
    entropy = total.log() - scaled.mul_(exps).sum(1) * LN_2 / total
    raw.copy_(exps.mul_(1 / total[:, None]))
    return log_probs, entropy


def _blockwise_softmax_(raw: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    parts = (softmax_(*rows, temperature) for rows in zip(raw.split(CPU_ROWS), targets.split(CPU_ROWS), strict=True))
    log_probs, entropy = map(torch.cat, zip(*parts, strict=True))
    return log_probs, entropy


def _softmax_for(device: torch.device, dtype: torch.dtype, size: int) -> Callable:
    if device.type == "cpu":
        return _blockwise_softmax_
    return compiled_softmax(device, dtype, size) if device.type == "cuda" else softmax_


@cache
def compiled_softmax(device: torch.device, dtype: torch.dtype, size: int) -> Callable:
    """`softmax_` compiled into one kernel, which reads the logits twice where eager mode reads them ten times."""
    fused = torch.compile(softmax_, dynamic=True, fullgraph=True)
    raw = torch.randn(9, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def results(softmax: Callable) -> list[Tensor]:
        probabilities = raw.clone()
        return [*softmax(probabilities, torch.arange(9, device=device), 0.7), probabilities]

    works = matches_plain(lambda: results(fused), results(softmax_), dtype, "Log-probabilities are not fused")
    return fused if works else softmax_
