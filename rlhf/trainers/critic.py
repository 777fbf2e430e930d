"""The critics, which estimate the reward that is still to come at each of an episode's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlhf.config import PPOConfig
from rlhf.data.encoding import Encoder
from rlhf.engine.classifier import Classifier
from rlhf.engine.loss_scale import LossScale
from rlhf.engine.network import Examples, MicroBatchResults, Work
from rlhf.engine.optimizer import backward
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.rewards.scorer import Scorer
from rlhf.rewards.sources.model import ModelScorer
from rlhf.rollout.episode import Episode
from rlhf.rollout.shaping import Shaping

HEAD_WIDTH, HEAD_LEARNING_RATE = 256, 1e-3


def reward_model_for_critic(rewards: Sequence[Scorer], encoder: Encoder) -> ModelScorer | None:
    """The critic is initialised from the first reward model that can read the policy's tokens."""
    models = (scorer for scorer in rewards if isinstance(scorer, ModelScorer))
    return next((scorer for scorer in models if scorer.model.reads_tokens_of(encoder)), None)


class Critic(ABC):
    reward_model: ModelScorer | None
    learning_rate: float
    named_parameters: dict[str, nn.Parameter]
    loss_scale: LossScale | None = None
    hidden_states_from: ModelScorer | Policy | None = None  # which the rollout must keep for it

    @abstractmethod
    def values(self, episodes: Sequence[Episode], shaping: Shaping) -> Tensor:
        """[N], at the policy's tokens, in the units of the shaped reward."""

    @abstractmethod
    def run_micro_batches(self, work: Work, examples: Examples) -> MicroBatchResults:
        """As `Network.run_micro_batches`."""

    def in_reward_units(self, outputs: Tensor, shaping: Shaping) -> Tensor:
        """A head's outputs [N, 1], calibrated, centred, weighted and scaled as the reward model's own are."""
        if not (scorer := self.reward_model):
            return outputs[:, 0]
        return scorer.weight * (scorer.model.scores_from(outputs) - shaping.first_means[scorer.key]) / shaping.scale


class SeparateCritic(Critic):
    """A second model: a copy of the reward model, or else the policy's start with a zero head."""

    def __init__(self, reference: Policy, start: str, reward_model: ModelScorer | None, config: PPOConfig) -> None:
        name = reward_model.model.name if reward_model else start
        self.reward_model, self.classifier = reward_model, Classifier(name, reference.dist, config, train=True)
        if not self.classifier.is_decoder:
            raise UserError(
                f"{name} has no score head for each token, which a separate critic needs; set critic: head."
            )
        self.learning_rate, self.loss_scale = config.peak_learning_rate, self.classifier.loss_scale
        self.named_parameters = self.classifier.named_parameters

    def values(self, episodes: Sequence[Episode], shaping: Shaping) -> Tensor:
        return self.in_reward_units(self.classifier.outputs([episode.sequence for episode in episodes]), shaping)

    def run_micro_batches(self, work: Work, examples: Examples) -> MicroBatchResults:
        return self.classifier.run_micro_batches(work, examples)


class HeadCritic(Critic):
    """A value head on hidden states that the rollout computed anyway, added to the reward model's score there."""

    def __init__(self, reference: Policy, start: str, reward_model: ModelScorer | None, config: PPOConfig) -> None:
        self.reward_model, self.hidden_states_from = reward_model, reward_model or reference
        self.score_head = reward_model.model.classifier.head if reward_model else None
        size = (self.score_head or reference.core.get_output_embeddings()).weight.shape[1]
        last = nn.Linear(HEAD_WIDTH, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.head = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, HEAD_WIDTH), nn.GELU(), last)
        self.head.to(reference.dist.device)
        self.learning_rate, self.named_parameters = HEAD_LEARNING_RATE, dict(self.head.named_parameters())

    def values(self, episodes: Sequence[Episode], shaping: Shaping) -> Tensor:
        states = torch.cat([e.hidden_states for e in episodes if e.hidden_states is not None]).float()
        values = self.head(states)[:, 0]
        return values + self.in_reward_units(self.score_head(states), shaping) if self.score_head else values

    def run_micro_batches(self, work: Work, examples: Examples) -> MicroBatchResults:
        batches = [list(range(len(examples)))] if examples else []
        return list(zip(batches, backward(1, work, batches, list(self.head.parameters())), strict=True))


CRITICS: dict[str, type[SeparateCritic | HeadCritic]] = {"separate": SeparateCritic, "head": HeadCritic}
