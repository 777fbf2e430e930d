"""PPO's clipped losses (Schulman et al., 2017), and the adaptive KL coefficient of Ziegler et al. (2019)."""

import torch
from torch import Tensor

KL_GAIN = 0.5  # five times Ziegler's, so that the controller acts within a run of tens of iterations
MAX_LOG_RATIO = 20.0
FULL_RATE_HEADROOM, MIN_RATE_SCALE = 6, 0.1  # the first is in iterations' worth of KL


def policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The clipped surrogate loss for each token, and where it was clipped."""
    ratios = (log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO).exp()  # [N]
    unclipped, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The clipped squared error for each token, and where it was clipped."""
    clipped_values = values.clamp(old_values - clip, old_values + clip)  # [N]
    unclipped, clipped = (values - returns).square(), (clipped_values - returns).square()
    return 0.5 * torch.maximum(unclipped, clipped), clipped > unclipped


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(old, new) for each token. Only a diagnostic: its gradient would be biased."""
    log_ratios = (log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios


def adapt_kl_coefficient(coefficient: float, kl: float, target: float) -> float:
    return coefficient * (1 + KL_GAIN * min(max(kl / target - 1, -0.2), 0.2))


def learning_rate_scale(kl: float, updates: int, kl_per_iteration: float) -> float:
    """The fraction of its learning rate that the next update gets, so that the KL grows at about this speed.

    It is proportional to the KL that is still allowed. It thus warms up, and it slows a policy that has run ahead.
    """
    headroom = kl_per_iteration * (updates + 1) - kl
    return min(max(headroom / (FULL_RATE_HEADROOM * kl_per_iteration), MIN_RATE_SCALE), 1.0)
