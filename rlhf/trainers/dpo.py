"""Direct preference optimisation (Rafailov et al., 2023): the Bradley-Terry loss on the policy's log-ratio."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rlhf.config import DPOConfig
from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt, TokenSequence
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data
from rlhf.data.splits import Splits
from rlhf.engine.policy import Policy
from rlhf.evaluation.accuracy import Pairs, accuracy, favours_longer, scored_groups, validation_metrics
from rlhf.evaluation.evaluator import Evaluator
from rlhf.evaluation.health import symptoms_after
from rlhf.evaluation.held_out import HeldOutEvaluation
from rlhf.models.saving import Model
from rlhf.objectives.preference import agreement, preference_loss
from rlhf.rewards.preference_groups import PreferenceGroup, batch_wins, normaliser_for
from rlhf.rewards.sources import ScorerLike
from rlhf.rollout.sampler import SamplingParams
from rlhf.rollout.samplers import best_sampler
from rlhf.runs.results.policy import DPOResult
from rlhf.trainers.base import RunContext, Trainer
from rlhf.trainers.datasets import Comparisons
from rlhf.trainers.guard import DPOGuard, guard_prompts
from rlhf.trainers.policy_setup import PolicySetup, with_max_new_tokens
from rlhf.trainers.selection import VALIDATION_ROWS, CheckpointSelector
from rlhf.trainers.supervised import Objective, fit, lowest_loss, sequences_of


class DPOTrainer(Trainer[DPOConfig, DPOResult]):
    """Trains a policy on pairs, ties, rankings and repeated votes, with no reward model and no sampling.

    Args:
        reference: What the log-ratio is measured from. Default: `model`.
        start: The untouched model, which the verdict also compares with. Default: the base under `model`'s adapter.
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
        start: Model | None = None,
        judge: ScorerLike | None = None,
        output: str | os.PathLike | None = None,
        eval_data: Data | None = None,
        tokenizer: Any = None,
        context: RunContext | None = None,
    ) -> None:
        super().__init__(model, config, output, tokenizer, context)
        self.setup = PolicySetup(self, reference, start, judge, tokenizer)
        self.ancestors.append(self.setup.reference)
        self.config = with_max_new_tokens(self)
        self.prepare(Comparisons(self.encoder, self.config), data, eval_data)

    def run(self) -> dict[str, Any]:
        config, train = self.config, self.splits.train
        evaluator = Evaluator(judge=[self.setup.judge] if self.setup.judge else [])
        evaluator.try_out(EncodedPrompt(train[0].prompt, [], {}))
        policy, reference = self.setup.load(self.policy_config)
        cached = ReferenceLogProbs(reference, train)

        def sums(groups: list[PreferenceGroup], indices: list[int]) -> Tensor:
            sequences, wins = sequences_of(groups), batch_wins(groups)
            scores = self._implicit_rewards(policy.sequence_log_probs(sequences) - cached.of(indices), sequences)
            return torch.stack([preference_loss(scores, wins), agreement(scores, wins)])

        def pairs_of(groups: Sequence[PreferenceGroup]) -> Pairs:
            def score(sequences: list[TokenSequence]) -> Tensor:
                log_ratios = np.subtract(*(model.sequence_log_probs_of(sequences) for model in (policy, reference)))
                return self._implicit_rewards(torch.tensor(log_ratios), sequences)

            return Pairs.of(scored_groups(groups, score, self.dist))

        names, cache = ("loss", "accuracy"), {"reference": cached.values}
        objective = Objective(sums, normaliser_for(train), names, cached.fill, cache)
        selector = self._selector(policy, reference, lambda rows: validation_metrics(pairs_of(rows)) if rows else {})
        kept = fit(policy, train, objective, config, self.stage, selector)
        summary = {"guard" if isinstance(selector, DPOGuard) else "checkpoint": kept}
        self.save_model(policy)
        with working("dpo: scoring held-out comparisons"):
            summary["comparisons"] = accuracy(pairs_of(self.splits.held_out[: config.eval_size]), favours_longer(train))
        return summary | self._verdict(policy, reference, evaluator)

    def _implicit_rewards(self, log_ratios: Tensor, sequences: list[TokenSequence]) -> Tensor:
        """beta * (log policy(reply) - log reference(reply)), per token if `length_normalized`."""
        if self.config.length_normalized:
            log_ratios = log_ratios / log_ratios.new_tensor([len(each.output_positions) for each in sequences])
        return cast(float, self.config.beta) * log_ratios

    def _selector(self, policy: Policy, reference: Policy, validate: Callable) -> CheckpointSelector | None:
        config, steps = self.config, self.config.steps_for(len(self.splits.train))
        rows = [
            split[: config.guard.replies] if config.guard else []
            for split in (self.splits.train, self.splits.validation)
        ]
        train, validation = map(self._prompts, rows)
        if not (config.guard and (train or validation)):
            return lowest_loss(policy, self.splits, config, self.stage, validate)
        prompts = guard_prompts(Splits(train, validation, []), config.guard)
        return DPOGuard(
            stage=self.stage,
            parameters=policy.named_parameters,
            steps=steps,
            limits=config.guard,
            evaluate=partial(self._evaluation(policy, reference, Evaluator()).for_guard, prompts),
            every=config.steps_between_validations(steps),
            validate=partial(validate, self.splits.validation[:VALIDATION_ROWS]),
        )

    def _verdict(self, policy: Policy, reference: Policy, evaluator: Evaluator) -> dict[str, Any]:
        """A log-ratio can rank every pair well while the policy's own replies fall apart, so those are sampled too."""
        prompts = self._prompts(self.splits.held_out[: self.config.eval_size])[: self.config.eval_replies]
        if not prompts:
            return {"prompts": 0, "examples": [], "symptoms": []}
        table, metrics = self.setup.verdict(self._evaluation(policy, reference, evaluator), prompts, self.policy_config)
        return metrics | {"symptoms": symptoms_after(table[1], table[0])}

    def _evaluation(self, policy: Policy, reference: Policy, evaluator: Evaluator) -> HeldOutEvaluation:
        params = SamplingParams(self.config.reply_tokens(self.encoder.max_length), self.config.temperature)
        return HeldOutEvaluation(best_sampler(policy), reference, evaluator, self.config.seed, params)

    def _prompts(self, groups: Sequence[PreferenceGroup]) -> list[EncodedPrompt]:
        """The distinct prompts that leave room for a reply."""
        room, prompts = (
            self.config.reply_tokens(self.encoder.max_length),
            {prompt_key(g.prompt): g.prompt for g in groups},
        )
        fitted = ((prompt, self.encoder.fit_prompt(prompt, room)[0]) for prompt in prompts.values())
        return [EncodedPrompt(prompt, ids, {}) for prompt, ids in fitted if ids]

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
