"""The critics: what a reply is expected to earn from each of its tokens on.

The `guide` is a reward model that can read the policy's tokens. A critic that has one starts from its score.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from rlhf.config import PPOConfig
from rlhf.data.encoding import Encoder
from rlhf.engine.classifier import Classifier
from rlhf.engine.cpu.workers import backward
from rlhf.engine.loss_scale import LossScale
from rlhf.engine.network import Examples, MicroBatchResults
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.rewards.scorer import Term
from rlhf.rewards.sources.model import ModelTerm
from rlhf.rollout.collect import Rollout

HEAD_WIDTH, HEAD_RATE = 256, 1e-3


def guide_among(terms: Sequence[Term], encoder: Encoder) -> ModelTerm | None:
    return next((term for term in terms if isinstance(term, ModelTerm) and term.model.reads_tokens_of(encoder)), None)


class Critic:
    rate: float
    named_parameters: dict[str, nn.Parameter]
    loss_scale: LossScale | None = None

    def __init__(self, guide: ModelTerm | None) -> None:
        self.guide = guide

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters.values())

    def values(self, rollout: Rollout, rows: Sequence[int], centres: Mapping[str, float]) -> Tensor:
        """[N], for the tokens of these replies, in units of the centred reward."""
        raise NotImplementedError

    def run_micro_batches(self, work: Callable[[list[int]], Tensor], items: Examples) -> MicroBatchResults:
        """As a network's."""
        raise NotImplementedError

    def as_reward(self, outputs: Tensor, centres: Mapping[str, float]) -> Tensor:
        """A head's outputs [N, 1], calibrated, centred and weighted as the guide's own are."""
        if not self.guide:
            return outputs[:, 0]
        return self.guide.weight * (self.guide.model.scores(outputs) - centres[self.guide.name])


class SeparateCritic(Critic):
    """A second model: a copy of the guide, or the policy's start with a zero head."""

    def __init__(self, reference: Policy, start: str, guide: ModelTerm | None, config: PPOConfig) -> None:
        super().__init__(guide)
        name = guide.model.name if guide else start
        self.classifier = Classifier(name, reference.dist, config, train=True)
        if not self.classifier.is_decoder:
            raise UserError(
                f"{name} has no score head for each token, which a separate critic needs; set critic: head."
            )
        self.rate, self.loss_scale = config.peak_learning_rate, self.classifier.loss_scale
        self.named_parameters = self.classifier.named_parameters

    def run_micro_batches(self, work: Callable[[list[int]], Tensor], items: Examples) -> MicroBatchResults:
        return self.classifier.run_micro_batches(work, items)

    def values(self, rollout: Rollout, rows: Sequence[int], centres: Mapping[str, float]) -> Tensor:
        return self.as_reward(self.classifier.outputs([rollout.sequences[row] for row in rows]), centres)


class HeadCritic(Critic):
    """A small network on hidden states that the rollout computed anyway, added to the guide's score at each token."""

    def __init__(self, reference: Policy, start: str, guide: ModelTerm | None, config: PPOConfig) -> None:
        super().__init__(guide)
        self.classifier = guide.model.classifier if guide else None
        size = (
            self.classifier.head.in_features
            if self.classifier
            else reference.core.get_output_embeddings().weight.shape[1]
        )
        last = nn.Linear(HEAD_WIDTH, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.head = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, HEAD_WIDTH), nn.GELU(), last)
        self.head.to(reference.dist.device)
        self.rate = HEAD_RATE
        self.named_parameters = dict(self.head.named_parameters())

    def run_micro_batches(self, work: Callable[[list[int]], Tensor], items: Examples) -> MicroBatchResults:
        batches = [list(range(len(items)))] if items else []
        return list(zip(batches, backward(1, work, batches, self.parameters()), strict=True))

    def values(self, rollout: Rollout, rows: Sequence[int], centres: Mapping[str, float]) -> Tensor:
        states = torch.cat([rollout.states[row] for row in rows]).float()
        values = self.head(states)[:, 0]
        return values + self.as_reward(self.classifier.head(states), centres) if self.classifier else values


CRITICS = {"separate": SeparateCritic, "head": HeadCritic}
