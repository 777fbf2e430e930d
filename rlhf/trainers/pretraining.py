"""The pretraining mix of InstructGPT's PPO-ptx (Ouyang et al., 2022): text that each policy step also imitates."""

from collections.abc import Collection
from typing import Any

from rlhf.config import PPOConfig
from rlhf.console import say, working
from rlhf.data.encoding import Encoder
from rlhf.data.read import Data
from rlhf.engine.policy import Policy
from rlhf.trainers.imitation import Example, ReadsDemonstrations, held_out_loss
from rlhf.trainers.loop import shuffled
from rlhf.trainers.preparation import Preparation


class Pretraining(ReadsDemonstrations):
    """The data takes the run's split, and none of it whose key is in `judged`."""

    name = "pretrain_data"

    def __init__(self, data: Data, encoder: Encoder, config: PPOConfig, judged: Collection[int]) -> None:
        self.encoder, self.config = encoder, config
        with working("ppo: reading pretrain_data"):
            self.prepared = Preparation(self, data, None, judged).result()
        say(f"ppo pretrain_data: {self.prepared.account}")

    def batch(self, step: int) -> list[Example]:
        """All ranks' rows for that optimiser step."""
        train, size = self.prepared.splits.train, self.config.pretrain_batch_size
        return [train[at] for at in shuffled(len(train), self.config.seed, step * size, size)]

    def figures(self, before: Policy, after: Policy) -> dict[str, Any]:
        held_out = self.prepared.splits.held_out[: self.config.eval_size]
        with working("ppo: scoring held-out pretrain_data"):
            sides = {"before": held_out_loss(before, held_out), "after": held_out_loss(after, held_out)}
        return {f"pretrain_perplexity_{side}": each.get("perplexity") for side, each in sides.items()}
