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
SIDES = ("after", "before", "start")  # as the log names the policy, the reference and the untouched model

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
            episodes = self._sample(self.sampler, prompts, [Stream.GUARD], self.params, loss=False)
            if not self.evaluator.pairwise:
                return self.evaluator.score([episodes])
            if not self._guard_baseline:
                baseline = self._sample(self._reference_sampler, prompts, [Stream.GUARD], self.params, loss=False)
                (self._guard_baseline,) = self.evaluator.score([baseline])
            return self.evaluator.score_against(episodes, self._guard_baseline)[:1]

        with self.sampler.policy.unsharded():
            return self._gathered(self.reference.dist.on_every_process(evaluate), prompts)[0]

    def for_verdict(self, prompts: Prompts, start: Policy | None, max_new_tokens: int, stage: StageWriter) -> Table:
        """Independent episodes from the policy, the reference and any other `start`. The stage logs them."""
        if not prompts:
            return [], []
        params = self.params._replace(max_new_tokens=max_new_tokens)

        def evaluate() -> Table:
            before = self._sample(self._reference_sampler, prompts, [Stream.VERDICT, 0], params, loss=True)
            after = self._sample(self.sampler, prompts, [Stream.VERDICT, 1], params, loss=True)
            others = [self._episodes(best_sampler(start), prompts, [Stream.VERDICT, 2], params)] if start else []
            return self.evaluator.score_against(after, before, *others)

        with working(f"{stage.name}: answering held-out prompts"), self.sampler.policy.unsharded():
            table = self._gathered(self.reference.dist.on_every_process(evaluate), prompts)
            examples = token_kl_examples(table[0], self.sampler.policy, self.reference, params.temperature)
        stage.append("held_out", _side_by_side(table))
        stage.append("departures", examples)  # the stored name of the per-token KL
        return table

    @cached_property
    def _reference_sampler(self) -> Sampler:
        return best_sampler(self.reference)

    def _episodes(self, sampler: Sampler, prompts: Prompts, stream: list[int], params: SamplingParams) -> list[Episode]:
        mine = dict(self.reference.dist.local_slice(list(enumerate(prompts))))
        return sample_episodes(sampler, mine, (self.seed, *stream), params)

    def _sample(
        self, sampler: Sampler, prompts: Prompts, stream: list[int], params: SamplingParams, loss: bool
    ) -> list[Episode]:
        episodes = self._episodes(sampler, prompts, stream, params)
        kl_temperature = None if sampler.policy is self.reference else self.params.temperature
        if kl_temperature:
            episodes = add_policy_log_probs(episodes, sampler, kl_temperature)
        return add_reference_metrics(episodes, self.reference, kl_temperature, loss)

    def _gathered(self, table: Table, prompts: Prompts) -> list[list[Episode]]:
        distinct = len({prompt_key(each.prompt) for each in prompts})
        gathered = [add_text_metrics(self.reference.dist.all_gather(list(episodes)), distinct) for episodes in table]
        if self.evaluator.pairwise:
            self.reference.dist.on_every_process(lambda: list(map(_check_judged, gathered)))
        return gathered


def _check_judged(episodes: Sequence[Episode]) -> None:
    if np.isnan([episode.metrics["judge"] for episode in episodes]).all():
        raise UserError("the judge gave no verdict on any held-out prompt; its answers failed or could not be parsed.")


def _side_by_side(table: Table) -> list[dict[str, Any]]:
    return [
        {"prompt": row[0].prompt} | {side: episode.record() for side, episode in zip(SIDES, row, strict=False)}
        for row in zip(*table, strict=True)
    ]


def verdict_metrics(table: Table, pairwise: bool, start_is_reference: bool) -> dict[str, Any]:
    """The fields of a `PolicyResult`, from `for_verdict`."""
    after, before, *others = table
    result: dict[str, Any] = {"prompts": len(after), "examples": _side_by_side(table)[:EXAMPLES_SHOWN]}
    if not after:
        return result
    old, new, keys = columns_of(before), columns_of(after), conversation_keys(episode.prompt for episode in after)
    for side, columns in (("before", old), ("after", new)):
        result |= {name if name == "kl" else f"{name}_{side}": mean for name, mean in means_of(columns).items()}

    def wins(metric: str, opponent: Sequence[Episode]) -> dict[str, Any]:
        theirs = np.array(columns_of(opponent)[metric])
        shares = 1 - theirs if pairwise and metric == "judge" else credit(new[metric] - theirs)
        replies = [episode.reply.shown for episode in after], [episode.reply.shown for episode in opponent]
        return asdict(win_rate(shares, *replies, keys))

    metrics = [metric for metric in ("judge", "reward") if metric in new]
    for metric in metrics:
        rates = wins(metric, before)
        result |= {"unjudged": unjudged} if (unjudged := len(after) - rates.pop("pairs")) else {}
        result |= {"judge_" * (metric == "judge") + name: value for name, value in rates.items()}
    if metrics and (start := before if start_is_reference else next(iter(others), None)):
        means = means_of(columns_of(start))
        about = {"by": metrics[0], "length": means["length"], "finished": means["finished"]}
        result["against_start"] = wins(metrics[0], start) | about | {"is_reference": start_is_reference}
    if "reward" in new and len(set(keys)) > 1:
        _, result["gain_low"], result["gain_high"] = mean_interval(np.subtract(new["reward"], old["reward"]), keys)
    return result
