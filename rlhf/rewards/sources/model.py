"""One reward model or classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf.config import SharedConfig
from rlhf.models.folders import identity, is_calibrated
from rlhf.rewards.config import Reward
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scorer import Response, Scorer

OPTIONS = ("label", "logit", "reply_only", "add_special_tokens")


class ModelScorer(Scorer):
    kind = "reward model"

    def __init__(self, model: RewardModel) -> None:
        self.name = model.label or ("model" if is_calibrated(model.metadata) else Path(model.name).name)
        self.model, self.models = model, [model]

    def score(self, responses: Sequence[Response]) -> list[float]:
        return self.model([each.prompt for each in responses], [each.reply for each in responses])

    def fingerprint(self) -> list[Any]:
        added = ["add_special_tokens"] * self.model.add_special_tokens
        return [identity(self.model.name), self.model.label, self.model.logit, self.model.reply_only, *added]


def from_spec(reward: Reward, config: SharedConfig) -> ModelScorer:
    reward.check_uses_only("a reward model or classifier", "weight", *OPTIONS)
    options: dict[str, Any] = {key: getattr(reward, key) for key in OPTIONS}
    return ModelScorer(RewardModel(str(reward.model), config=config, **options))
