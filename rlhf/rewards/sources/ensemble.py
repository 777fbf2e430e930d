"""Several reward models as one: a reply must please them on average, or please them all (Coste et al., 2023)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlhf.config import SharedConfig
from rlhf.errors import UserError
from rlhf.models.folders import is_calibrated
from rlhf.rewards.config import Reward
from rlhf.rewards.scorer import Response, Scorer
from rlhf.rewards.sources import model


class Ensemble(Scorer):
    kind = "ensemble of reward models"

    def __init__(self, members: list[model.ModelScorer], combine: str) -> None:
        self.name, self.members, self.combine = "ensemble", members, combine
        self.models = [member.model for member in members]

    def score(self, responses: Sequence[Response]) -> np.ndarray:
        return self.with_members(responses)[0]

    def with_members(self, responses: Sequence[Response]) -> list[np.ndarray]:
        scores = [member(responses) for member in self.members]
        worst = np.min if self.weight >= 0 else np.max  # of something to avoid, the highest score is the worst
        return [worst(scores, axis=0) if self.combine == "worst" else np.mean(scores, axis=0), *scores]

    def fingerprint(self) -> list[Any]:
        return [self.combine, *(member.fingerprint() for member in self.members)]


def from_spec(reward: Reward, config: SharedConfig) -> Ensemble:
    specs = [replace(reward, model=name, ensemble=None, combine="mean") for name in reward.models]
    ensemble = Ensemble([model.from_spec(spec, config) for spec in specs], reward.combine)
    for member in ensemble.models if reward.combine == "worst" else []:
        if not (member.label or is_calibrated(member.metadata)):
            raise UserError(
                f"{member.name} was not trained here, so its scores have an arbitrary offset, and the worst of the "
                "ensemble would be whichever model's is lowest. Use `combine: mean`."
            )
    return ensemble
