"""Direct preference optimisation (Rafailov et al., 2023): the reward model's loss on the policy's log-ratio."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.config import DPOConfig
from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt, TokenSequence
from rlhf.data.messages import prompt_key
from rlhf.data.records import Comparison
from rlhf.data.tally import Tally
from rlhf.engine.policy import Policy
from rlhf.evaluation.accuracy import Pairs, accuracy
from rlhf.evaluation.evaluator import Evaluator, figures
from rlhf.evaluation.health import symptoms_after
from rlhf.objectives.preference import agreement, preference_loss
from rlhf.rewards.preference_groups import PreferenceGroup, joined_wins, preference_groups
from rlhf.rewards.scorer import probe
from rlhf.runs.dpo_result import DPOResult
from rlhf.trainers.policy import PolicyTrainer
from rlhf.trainers.preferring import ReadsComparisons, divisor_for, favours_longer, scored
from rlhf.trainers.supervised import Objective, fit, sequences_of


class DPOTrainer(ReadsComparisons, PolicyTrainer[DPOConfig, PreferenceGroup, DPOResult]):
    """Trains a policy on pairs, ties, rankings and repeated votes, with no reward model and no sampling."""

    name, config_type, result_type = "dpo", DPOConfig, DPOResult

    def encode(self, rows: Sequence[Comparison], tally: Tally) -> Iterator[PreferenceGroup]:
        for row in rows:
            tally.noted.update(self.encoder.remarks(row.prompt, row.replies))
        return preference_groups(rows, self.encoder.alternatives, tally)

    def run(self) -> dict[str, Any]:
        train = self.splits.train
        probe(filter(None, [self.judge]), train[0].prompt, {})
        policy, reference = self.load()
        referred = ReferenceLikelihoods(reference, train)

        def sums(groups: list[PreferenceGroup], places: list[int]) -> Tensor:
            log_ratios = policy.sequence_log_probs(sequences_of(groups)) - referred.at(places)
            scores, wins = self.config.beta * log_ratios, joined_wins(groups)
            return torch.stack([preference_loss(scores, wins), agreement(scores, wins)])

        objective = Objective(sums, divisor_for(train), ("loss", "accuracy"), referred.fill, referred.memo)
        fit(policy, train, objective, self.config, self.stage)
        with policy.unsharded(saving=True):
            self.stage.save_model(lambda folder: policy.save(folder, chat=self.chat))
        return self._accuracy(policy, reference) | self._verdict(policy, reference)

    def _accuracy(self, policy: Policy, reference: Policy) -> dict[str, Any]:
        """Of the implicit reward, on held-out comparisons."""

        def implicit(sequences: list[TokenSequence]) -> np.ndarray:
            return self.config.beta * np.subtract(
                policy.sequence_log_probs_of(sequences), reference.sequence_log_probs_of(sequences)
            )

        with working("dpo: scoring held-out comparisons"):
            rows = scored(self.splits.held_out[: self.config.eval_size], implicit, self.dist)
        return {"comparisons": accuracy(Pairs.of(rows), favours_longer(self.splits.train))}

    def _verdict(self, policy: Policy, reference: Policy) -> dict[str, Any]:
        """A log-ratio can rank every pair well while the policy's own replies fall apart, so those are read too."""
        config = self.config
        prompts: dict[Any, EncodedPrompt] = {}
        room = config.reply_tokens(self.encoder.max_length)
        for group in self.splits.held_out[: config.eval_size]:
            if len(prompts) < config.eval_replies and (ids := self.encoder.fit_prompt(group.prompt, room)[0]):
                prompts[prompt_key(group.prompt)] = EncodedPrompt(group.prompt, ids, {})
        examiner = Evaluator(reference, [], self.judge, config.seed, room, config.temperature)
        rows = examiner.verdict(policy, list(prompts.values()), self.stage)
        return figures(rows) | {"symptoms": symptoms_after(rows)}


class ReferenceLikelihoods:
    """The reference's log-probability of each training reply, computed when it is first needed and then kept."""

    def __init__(self, reference: Policy, groups: Sequence[PreferenceGroup]) -> None:
        self.reference, self.starts = reference, np.cumsum([0, *(len(group.replies) for group in groups)])
        self.known = torch.full((int(self.starts[-1]),), torch.nan)
        self.memo = {"reference": self.known}

    def fill(self, groups: list[PreferenceGroup], places: list[int]) -> None:
        """Every rank calls this with its own, and learns the others'."""
        new = {at: each for at, each in zip(places, groups, strict=True) if self.known[self.starts[at]].isnan()}
        dist, sequences = self.reference.dist, sequences_of(list(new.values()))
        sums = dist.on_every_process(lambda: self.reference.sequence_log_probs_of(sequences))
        for slots, values in dist.all_gather([(self._slots(list(new)), sums)]):
            self.known[slots] = torch.tensor(values)

    def at(self, places: list[int]) -> Tensor:
        return self.known[self._slots(places)].to(self.reference.dist.device)

    def _slots(self, places: list[int]) -> list[int]:
        return [slot for at in places for slot in range(self.starts[at], self.starts[at + 1])]
