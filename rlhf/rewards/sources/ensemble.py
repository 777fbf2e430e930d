"""Several reward models as one: a reply must please them on average, or please them all (Coste et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlhf.config import SharedConfig
from rlhf.data.records import Prompt
from rlhf.errors import UserError
from rlhf.models.folders import is_calibrated
from rlhf.rewards.config import Reward
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scorer import RowColumns, Term
from rlhf.rewards.sources import model


@dataclass(frozen=True, kw_only=True)
class EnsembleTerm(Term):
    members: list[model.ModelTerm]
    combine: str

    def scores(self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns) -> np.ndarray:
        return self.with_members(prompts, replies, columns)[0]

    def with_members(
        self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        each = [member(prompts, replies, columns) for member in self.members]
        worst = np.min if self.weight >= 0 else np.max  # of something to avoid, the most is the worst
        return worst(each, axis=0) if self.combine == "worst" else np.mean(each, axis=0), each

    def fingerprint(self) -> list[Any]:
        return [self.combine, *(member.fingerprint() for member in self.members)]

    @property
    def models(self) -> list[RewardModel]:
        return [member.model for member in self.members]


def opened(reward: Reward, config: SharedConfig) -> EnsembleTerm:
    alone = [replace(reward, model=name, ensemble=None, combine="mean") for name in reward.models]
    term = EnsembleTerm(name="ensemble", members=[model.opened(each, config) for each in alone], combine=reward.combine)
    for member in term.models if reward.combine == "worst" else []:
        if not (member.label or is_calibrated(member.notes)):
            raise UserError(
                f"{member.name} was not trained here, so its scores have an arbitrary offset, and the worst of the "
                "ensemble would be whichever model's is lowest. Use `combine: mean`."
            )
    return term
