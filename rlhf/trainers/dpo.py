"""Direct preference optimisation (Rafailov et al., 2023): the Bradley-Terry loss on the policy's log-ratio."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.config import DPOConfig
from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt, TokenSequence
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data
from rlhf.engine.policy import Policy
from rlhf.evaluation.accuracy import Pairs, accuracy, favours_longer, scored_groups
from rlhf.evaluation.evaluator import Evaluator
from rlhf.evaluation.health import symptoms_after
from rlhf.evaluation.held_out import HeldOutEvaluation, verdict_metrics
from rlhf.models.saving import Model
from rlhf.objectives.preference import agreement, preference_loss
from rlhf.rewards.preference_groups import PreferenceGroup, batch_wins, normaliser_for
from rlhf.rewards.sources import ScorerLike
from rlhf.rollout.sampler import SamplingParams
from rlhf.rollout.samplers import best_sampler
from rlhf.runs.results.policy import DPOResult
from rlhf.trainers.base import RunContext, Trainer
from rlhf.trainers.datasets import Comparisons
from rlhf.trainers.policy_setup import PolicySetup, with_learning_rate, with_max_new_tokens
from rlhf.trainers.supervised import Objective, fit, sequences_of


class DPOTrainer(Trainer[DPOConfig, DPOResult]):
    """Trains a policy on pairs, ties, rankings and repeated votes, with no reward model and no sampling.

    Args:
        reference: What the log-ratio is measured from. Default: `model`.
        judge: A scorer that is never trained against, for the verdict.
    """

    name, config_type = "dpo", DPOConfig

    def __init__(
        self,
        model: Model,
        data: Data,
        config: DPOConfig | None = None,
        *,
        reference: Model | None = None,
        judge: ScorerLike | None = None,
        output: str | os.PathLike | None = None,
        eval_data: Data | None = None,
        tokenizer: Any = None,
        context: RunContext | None = None,
    ) -> None:
        super().__init__(model, config, output, tokenizer, context)
        self.setup = PolicySetup(self, reference, judge, tokenizer)
        self.ancestors.append(self.setup.reference)
        self.config = with_max_new_tokens(self)
        self.prepare(Comparisons(self.encoder, self.config), data, eval_data)
        self.config = with_learning_rate(self)

    def run(self) -> dict[str, Any]:
        train, evaluator = self.splits.train, Evaluator(judge=[self.setup.judge] if self.setup.judge else [])
        evaluator.try_out(EncodedPrompt(train[0].prompt, [], {}))
        policy, reference = self.setup.load(self.policy_config)
        cached = ReferenceLogProbs(reference, train)

        def sums(groups: list[PreferenceGroup], indices: list[int]) -> Tensor:
            log_ratios = policy.sequence_log_probs(sequences_of(groups)) - cached.of(indices)
            scores, wins = self.config.beta * log_ratios, batch_wins(groups)
            return torch.stack([preference_loss(scores, wins), agreement(scores, wins)])

        names, cache = ("loss", "accuracy"), {"reference": cached.values}
        objective = Objective(sums, normaliser_for(train), names, cached.fill, cache)
        fit(policy, train, objective, self.config, self.stage)
        self.save_model(policy)
        return self._accuracy(policy, reference) | self._verdict(policy, reference, evaluator)

    def _accuracy(self, policy: Policy, reference: Policy) -> dict[str, Any]:
        def implicit_rewards(sequences: list[TokenSequence]) -> np.ndarray:
            log_probs = policy.sequence_log_probs_of(sequences), reference.sequence_log_probs_of(sequences)
            return self.config.beta * np.subtract(*log_probs)

        with working("dpo: scoring held-out comparisons"):
            scored = scored_groups(self.splits.held_out[: self.config.eval_size], implicit_rewards, self.dist)
        return {"comparisons": accuracy(Pairs.of(scored), favours_longer(self.splits.train))}

    def _verdict(self, policy: Policy, reference: Policy, evaluator: Evaluator) -> dict[str, Any]:
        """A log-ratio can rank every pair well while the policy's own replies fall apart, so those are sampled too."""
        config = self.config
        params = SamplingParams(config.reply_tokens(self.encoder.max_length), config.temperature)
        prompts: dict[Any, EncodedPrompt] = {}
        for group in self.splits.held_out[: config.eval_size]:
            if len(prompts) < config.eval_replies and (
                ids := self.encoder.fit_prompt(group.prompt, params.max_new_tokens)[0]
            ):
                prompts[prompt_key(group.prompt)] = EncodedPrompt(group.prompt, ids, {})
        if not prompts:  # choosing the samplers would run both models for nothing
            return verdict_metrics([], []) | {"symptoms": symptoms_after([], [])}
        evaluation = HeldOutEvaluation(best_sampler(policy), reference, evaluator, config.seed, params)
        before, after = evaluation.for_verdict(list(prompts.values()), self.stage)
        return verdict_metrics(before, after) | {"symptoms": symptoms_after(before, after)}

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | self.setup.inputs()


class ReferenceLogProbs:
    """The reference's log-probability of each training reply, computed when it is first needed and then kept."""

    def __init__(self, reference: Policy, groups: Sequence[PreferenceGroup]) -> None:
        self.reference, self.starts = reference, np.cumsum([0, *(len(group.replies) for group in groups)])
        self.values = torch.full((int(self.starts[-1]),), torch.nan)

    def fill(self, groups: list[PreferenceGroup], indices: list[int]) -> None:
        """Every rank calls this with its own groups, and learns the others' values."""
        new = {i: group for i, group in zip(indices, groups, strict=True) if self.values[self.starts[i]].isnan()}
        dist, sequences = self.reference.dist, sequences_of(list(new.values()))
        log_probs = dist.on_every_process(lambda: self.reference.sequence_log_probs_of(sequences))
        for slots, values in dist.all_gather([(self._slots(list(new)), log_probs)]):
            self.values[slots] = torch.tensor(values)

    def of(self, indices: list[int]) -> Tensor:
        return self.values[self._slots(indices)].to(self.reference.dist.device)

    def _slots(self, indices: list[int]) -> list[int]:
        return [slot for i in indices for slot in range(self.starts[i], self.starts[i + 1])]
