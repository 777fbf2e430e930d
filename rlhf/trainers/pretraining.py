"""The pretraining mix of InstructGPT's PPO-ptx (Ouyang et al., 2022): text that each policy step also trains on."""

from collections.abc import Collection
from typing import Any

from rlhf.config import PPOConfig
from rlhf.console import say, working
from rlhf.data.encoding import Encoder
from rlhf.data.read import Data
from rlhf.engine.policy import Policy
from rlhf.trainers.datasets import Demonstrations, Example
from rlhf.trainers.loop import shuffled
from rlhf.trainers.preparation import Preparation
from rlhf.trainers.sft import held_out_loss


class PretrainingMix:
    """The data takes the run's split, and rows whose key is in `eval_keys` are left out."""

    def __init__(self, data: Data, encoder: Encoder, config: PPOConfig, eval_keys: Collection[int]) -> None:
        self.config = config
        with working("ppo: reading pretrain_data"):
            self.data = Preparation("pretrain_data", Demonstrations(encoder, config), data, None, eval_keys).result()
        say(f"ppo pretrain_data: {self.data.description}")

    def batch(self, step: int) -> list[Example]:
        """All ranks' rows for that optimiser step."""
        train, size = self.data.splits.train, self.config.pretrain_batch_size
        return [train[index] for index in shuffled(len(train), self.config.seed, step * size, size)]

    def perplexities(self, before: Policy, after: Policy) -> dict[str, Any]:
        held_out = self.data.splits.held_out[: self.config.eval_size]
        sides = {"before": held_out_loss(before, held_out), "after": held_out_loss(after, held_out)}
        return {f"pretrain_perplexity_{side}": metrics.get("perplexity") for side, metrics in sides.items()}
