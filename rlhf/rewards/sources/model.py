"""One reward model or classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlhf.config import SharedConfig
from rlhf.data.records import Prompt, Reply
from rlhf.models.folders import identity, is_calibrated
from rlhf.rewards.config import Reward
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scorer import TOOL_CALLS, RowColumns, Term


@dataclass(frozen=True, kw_only=True)
class ModelTerm(Term):
    model: RewardModel

    @classmethod
    def of(cls, model: RewardModel) -> Self:
        return cls(name=model.label or ("model" if is_calibrated(model.notes) else Path(model.name).name), model=model)

    def scores(self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns) -> list[float]:
        pairs = zip(replies, columns, strict=True)
        return self.model(
            prompts, [Reply(r, tool_calls=tuple(c[TOOL_CALLS])) if TOOL_CALLS in c else r for r, c in pairs]
        )

    def fingerprint(self) -> list[Any]:
        added = ["add_special_tokens"] * self.model.add_special_tokens
        return [identity(self.model.name), self.model.label, self.model.logit, self.model.reply_only, *added]

    @property
    def models(self) -> list[RewardModel]:
        return [self.model]


def opened(reward: Reward, config: SharedConfig) -> ModelTerm:
    options: dict[str, Any] = {
        key: getattr(reward, key) for key in ("label", "logit", "reply_only", "add_special_tokens")
    }
    return ModelTerm.of(RewardModel(str(reward.model), config=config, **options))
