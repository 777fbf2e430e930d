"""From hidden states to log-probabilities, a chunk at a time, so that no [N, V] tensor is kept."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CPU_CHUNK, GPU_CHUNK = 128, 2048


class Vocabulary:
    """A model's output layer at a temperature. The sampler and the trainers both get their logits here."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, temperature: float) -> None:
        self.weight, self.temperature = weight.to(dtype), temperature  # [V, E]
        self.centre = self.weight.detach()[:: len(weight) // 256 + 1].mean(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits less about their mean. GPT-2's lie near -100, where bf16 would round them to halves."""
        hidden = hidden.to(self.weight.dtype)
        shift = hidden.detach() @ self.centre
        return torch.addmm(-shift[:, None], hidden, self.weight.t()).float().div_(self.temperature)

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
            logits = self.logits(hidden)
            logits -= logits.amax(1, keepdim=True)
            odds = logits.exp()
            total = odds.sum(1)
            chosen = logits.gather(1, targets[:, None]).squeeze(1) - total.log()
            entropy = total.log() - logits.mul_(odds).sum(1) / total
        if hidden.requires_grad:
            with torch.no_grad():
                odds.scatter_add_(1, targets[:, None], -total[:, None])
                slope = (odds.to(self.weight.dtype) @ self.weight).float() / (-self.temperature * total[:, None])
            chosen = chosen + ((hidden - hidden.detach()) * slope).sum(1)  # adds 0, whose gradient is the slope
        return torch.stack([chosen, entropy], 1)


def picked(logits: Tensor, targets: Tensor) -> Tensor:
    """The same two columns from whole logits, by the textbook route."""
    log_probs = logits.log_softmax(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(1)
    return torch.stack([log_probs.gather(1, targets[:, None]).squeeze(1), entropy], 1)
