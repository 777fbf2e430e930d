"""Evaluating a policy in training on held-out prompts: for the guard, and for the stage's final verdict."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt
from rlhf.data.messages import prompt_key
from rlhf.data.splits import conversation_keys
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.evaluation.evaluator import Evaluator, Table, add_reference_metrics
from rlhf.evaluation.intervals import credit, mean_interval
from rlhf.evaluation.metrics import add_text_metrics, columns_of, means_of
from rlhf.evaluation.token_kl import token_kl_examples
from rlhf.evaluation.win_rates import win_rate
from rlhf.rollout.episode import Episode
from rlhf.rollout.sampler import Sampler, SamplingParams, Stream, add_policy_log_probs, sample_episodes
from rlhf.rollout.samplers import best_sampler
from rlhf.runs.writer import StageWriter

EXAMPLES_SHOWN = 5

type Prompts = Sequence[EncodedPrompt]


@dataclass
class HeldOutEvaluation:
    """Each rank samples and scores a slice of the prompts, and every rank gets all the episodes."""

    sampler: Sampler
    reference: Policy
    evaluator: Evaluator
    seed: int
    params: SamplingParams
    _guard_baseline: Sequence[Episode] = ()

    def for_guard(self, prompts: Prompts) -> list[Episode]:
        """With the same random numbers at every call, so that calls can be compared episode by episode."""

        def evaluate() -> Table:
            episodes = self._sample(self.sampler, prompts, [Stream.GUARD], loss=False)
            if not self.evaluator.pairwise:
                return self.evaluator.score([episodes])
            if not self._guard_baseline:
                baseline = self._sample(self._reference_sampler, prompts, [Stream.GUARD], loss=False)
                (self._guard_baseline,) = self.evaluator.score([baseline])
            return self.evaluator.score_against(self._guard_baseline, episodes)[1:]

        with self.sampler.policy.unsharded():
            return self._gathered(self.reference.dist.on_every_process(evaluate), prompts)[0]

    def for_verdict(self, prompts: Prompts, stage: StageWriter) -> Table:
        """The reference's episodes and the policy's, sampled independently. The stage logs them."""
        if not prompts:
            return [], []

        def evaluate() -> Table:
            before = self._sample(self._reference_sampler, prompts, [Stream.VERDICT, 0], loss=True)
            after = self._sample(self.sampler, prompts, [Stream.VERDICT, 1], loss=True)
            return self.evaluator.score_against(before, after)

        with working(f"{stage.name}: answering held-out prompts"), self.sampler.policy.unsharded():
            before, after = self._gathered(self.reference.dist.on_every_process(evaluate), prompts)
            examples = token_kl_examples(after, self.sampler.policy, self.reference, self.params.temperature)
        stage.append("held_out", _side_by_side(before, after))
        stage.append("departures", examples)  # the stored name of the per-token KL
        return before, after

    @cached_property
    def _reference_sampler(self) -> Sampler:
        return best_sampler(self.reference)

    def _sample(self, sampler: Sampler, prompts: Prompts, stream: list[int], loss: bool) -> list[Episode]:
        mine = dict(self.reference.dist.local_slice(list(enumerate(prompts))))
        episodes = sample_episodes(sampler, mine, (self.seed, *stream), self.params)
        kl_temperature = None if sampler.policy is self.reference else self.params.temperature
        if kl_temperature:
            episodes = add_policy_log_probs(episodes, sampler, kl_temperature)
        return add_reference_metrics(episodes, self.reference, kl_temperature, loss)

    def _gathered(self, table: Table, prompts: Prompts) -> list[list[Episode]]:
        distinct = len({prompt_key(each.prompt) for each in prompts})
        gathered = [add_text_metrics(self.reference.dist.all_gather(list(episodes)), distinct) for episodes in table]
        if self.evaluator.pairwise:
            self.reference.dist.on_every_process(lambda: _check_judged(gathered[0]))
        return gathered


def _check_judged(episodes: Sequence[Episode]) -> None:
    if np.isnan([episode.metrics["judge"] for episode in episodes]).all():
        raise UserError("the judge gave no verdict on any held-out prompt; its answers failed or could not be parsed.")


def _side_by_side(before: Sequence[Episode], after: Sequence[Episode]) -> list[dict[str, Any]]:
    return [{"prompt": a.prompt, "before": a.record(), "after": b.record()} for a, b in zip(before, after, strict=True)]


def verdict_metrics(before: Sequence[Episode], after: Sequence[Episode]) -> dict[str, Any]:
    """The fields of a `PolicyResult`."""
    result: dict[str, Any] = {"prompts": len(after), "examples": _side_by_side(before, after)[:EXAMPLES_SHOWN]}
    if not after:
        return result
    old, new, keys = columns_of(before), columns_of(after), conversation_keys(episode.prompt for episode in after)
    for side, columns in (("before", old), ("after", new)):
        result |= {name if name == "kl" else f"{name}_{side}": mean for name, mean in means_of(columns).items()}
    for metric, prefix in (("reward", ""), ("judge", "judge_")):
        if metric in new:
            shares = credit(np.subtract(new[metric], old[metric]))
            wins = win_rate(shares, [e.reply.shown for e in after], [e.reply.shown for e in before], keys)
            result |= {prefix + name: value for name, value in asdict(wins).items() if name != "pairs"}
            result |= {"unjudged": len(after) - wins.pairs} if wins.pairs < len(after) else {}
    if "reward" in new and len(set(keys)) > 1:
        _, result["gain_low"], result["gain_high"] = mean_interval(np.subtract(new["reward"], old["reward"]), keys)
    return result
