"""Advantage estimators. Each choice of `PPOConfig.estimator` is a module here with `USES_CRITIC` and `advantages`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from rlhf.config import PPOConfig, estimator_name
from rlhf.errors import UserError
from rlhf.objectives.ppo import at_the_end


@dataclass(frozen=True)
class Episodes:
    """One rank's replies. All of a prompt's samples are here, next to each other."""

    scores: Tensor  # [B] centred, and less any penalty for not stopping
    costs: Tensor  # [B, T] what each token pays for leaving the reference; 0 outside the mask
    values: Tensor  # [B, T] the critic's, or 0
    mask: Tensor  # [B, T]
    total: Callable[[Tensor], Tensor]  # sums over all ranks

    @property
    def rewards(self) -> Tensor:
        """[B, T]: each token pays its cost, and the last one earns the reply's score."""
        return at_the_end(-self.costs, self.scores, self.mask)


class Estimator(Protocol):
    USES_CRITIC: bool

    def advantages(self, episodes: Episodes, config: PPOConfig) -> Tensor:
        """[B, T], as the policy's loss takes them."""


def estimator_of(config: PPOConfig) -> Estimator:
    has_critic = config.critic != "none"
    name = estimator_name(config.critic, config.estimator)
    estimator: Any = importlib.import_module(f"{__name__}.{name}")
    if has_critic != estimator.USES_CRITIC:
        way_out = "head or separate" if estimator.USES_CRITIC else "none"
        raise UserError(f"the estimator {name} does not go with `critic: {config.critic}`; set critic to {way_out}.")
    if not has_critic and config.samples_per_prompt < 2:
        raise UserError(
            "without a critic, a reply is judged beside its prompt's others: raise samples_per_prompt to 2."
        )
    return estimator
