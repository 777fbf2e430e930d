"""PPO's arithmetic (Schulman et al., 2017), with the per-token KL penalty of Ziegler et al. (2019).

A mask is true at a reply's tokens, which come first in their row. Nothing outside it reaches a result.
"""

import torch
from torch import Tensor

KL_GAIN = 0.5  # five times Ziegler's, so that the controller acts within a run of tens of iterations
MAX_LOG_RATIO = 20.0


def kl_costs(log_ratios: Tensor, mask: Tensor, coefficient: float) -> Tensor:
    """What each token pays for leaving the reference."""
    return torch.where(mask, coefficient * log_ratios, 0.0)


def at_the_end(rewards: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """`rewards` [B, T], with `scores` [B] added at each reply's last token."""
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def mean_of_others(values: Tensor, samples: int) -> Tensor:
    """For each reply, the mean over its prompt's other replies, or 0 if there are none (Kool et al., 2019)."""
    groups = values.view(-1, samples)
    return ((groups.sum(1, keepdim=True) - groups) / max(samples - 1, 1)).flatten()


def generalised_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE, where `values[:, t]` is the value before token t is chosen and a reply's end is worth 0."""
    values = torch.where(mask, values, 0.0)
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    deltas = torch.where(mask, rewards + gamma * following - values, 0.0)  # [B, T]
    # A scan by doubling: after each pass, every token has summed twice as many of the deltas ahead of it.
    reach = 1
    while reach < deltas.shape[1]:
        deltas = deltas + (gamma * gae_lambda) ** reach * torch.nn.functional.pad(deltas[:, reach:], (0, reach))
        reach *= 2
    return deltas


def moments(values: Tensor) -> Tensor:
    """Count, sum and sum of squares: these add up over ranks, as means do not."""
    values = values.cpu().double()
    return torch.stack([values.new_tensor(values.numel()), values.sum(), values.square().sum()])


def mean_and_variance(total: Tensor) -> tuple[float, float]:
    count, first, second = total.tolist()
    return first / count, max(second / count - (first / count) ** 2, 0.0)


def whitened(values: Tensor, total: Tensor) -> Tensor:
    mean, variance = mean_and_variance(total)
    return (values - mean) / (variance + 1e-8) ** 0.5


def policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The clipped surrogate for each token, and where the clip held."""
    ratios = (log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO).exp()  # [N]
    free, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.maximum(free, clipped), clipped > free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The clipped squared error for each token, and where the clip held."""
    near = values.clamp(old_values - clip, old_values + clip)  # [N]
    free, clipped = (values - returns).square(), (near - returns).square()
    return 0.5 * torch.maximum(free, clipped), clipped > free


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(old, new) for each token. A diagnostic: its gradient would be biased."""
    log_ratios = (log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios


def adapted_coefficient(coefficient: float, kl: float, target: float) -> float:
    return coefficient * (1 + KL_GAIN * min(max(kl / target - 1, -0.2), 0.2))
