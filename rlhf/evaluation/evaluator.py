"""A policy's replies to prompts that it was not trained on, with their scores; and the verdict's figures from them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt
from rlhf.data.messages import prompt_key
from rlhf.data.records import Reply
from rlhf.data.splits import conversation_keys
from rlhf.engine.policy import Policy
from rlhf.evaluation.intervals import credit, mean_interval
from rlhf.evaluation.measuring import measured, reply_in
from rlhf.evaluation.metrics import MEMBER, Measured, columns_of, means_of, with_traits
from rlhf.evaluation.token_kl import departures
from rlhf.evaluation.win_rates import win_rate
from rlhf.rewards.scorer import Term, shortened_by, term_inputs, weighted_sum
from rlhf.rollout.sampler import Stream, rescored, sample
from rlhf.runs.writer import Stage

SIDES = ("before", "after")
EXAMPLES_SHOWN = 5


@dataclass(frozen=True)
class Evaluator:
    reference: Policy
    terms: Sequence[Term]  # the training reward, if there is one
    judge: Term | None
    seed: int
    max_new_tokens: int
    temperature: float

    def replies(
        self, policy: Policy, prompts: Sequence[EncodedPrompt], key: Sequence[int], *, loss: bool = False
    ) -> list[Measured]:
        """A row for each prompt, on every rank. The same `key` gives a prompt the same luck."""
        with policy.unsharded():
            rows = policy.dist.all_gather(policy.dist.on_every_process(lambda: self._share(policy, prompts, key, loss)))
        return with_traits(rows, len({prompt_key(each.prompt) for each in prompts}))

    def _share(
        self, policy: Policy, prompts: Sequence[EncodedPrompt], key: Sequence[int], loss: bool
    ) -> list[Measured]:
        places = policy.dist.local_slice(range(len(prompts)))
        mine, keys = [prompts[at] for at in places], [(self.seed, *key, at) for at in places]
        drawn = sample(policy, [each.ids for each in mine], keys, 1, self.max_new_tokens, self.temperature)
        texts, kl_at = [each.prompt for each in mine], None if policy is self.reference else self.temperature
        drawn = rescored(policy, drawn, kl_at) if kl_at else drawn
        rows = measured(texts, drawn, self.reference, [each.sequence for each in drawn], kl_at=kl_at, loss=loss)
        scores = self._scores(mine, [reply_in(row) for row in rows])
        return [row | {name: float(each[at]) for name, each in scores.items()} for at, row in enumerate(rows)]

    def _scores(self, prompts: Sequence[EncodedPrompt], replies: list[Reply]) -> dict[str, np.ndarray]:
        given = term_inputs(prompts, replies)
        scores: dict[str, Any] = {}
        for term in self.terms:
            own, members = term.with_members(*given)
            scores["reward"] = scores.get("reward", 0) + term.weight * own
            scores |= {f"{MEMBER}{term.name}/{n}": term.weight * each for n, each in enumerate(members, 1)}
        return scores | ({"judge": weighted_sum([self.judge], *given)} if self.judge else {})

    def verdict(self, policy: Policy, prompts: Sequence[EncodedPrompt], stage: Stage) -> list[Measured]:
        """For each prompt, the reference's reply and the policy's, drawn independently. The stage keeps them."""
        with working(f"{stage.name}: answering held-out prompts"), policy.unsharded():
            shortened = shortened_by(scorers := [*self.terms, *filter(None, [self.judge])])
            before, after = (
                self.replies(model, prompts, (Stream.VERDICT, side), loss=True)
                for side, model in enumerate((self.reference, policy))
            )
            if policy.dist.all_reduce_max(shortened_by(scorers) > shortened):  # so that both replies have one prompt
                rows = [row for pair in zip(before, after, strict=True) for row in pair]
                twice = [prompt for prompt in prompts for _ in SIDES]
                for name, scores in policy.dist.on_main_process(
                    lambda: self._scores(twice, list(map(reply_in, rows)))
                ).items():
                    for row, score in zip(rows, scores.tolist(), strict=True):
                        row[name] = score
            tokens = departures(policy, self.reference, prompts, after, self.temperature)
        for row in (*before, *after):
            del row["tokens"], row["sampled"]
        rows = [{"prompt": p.prompt, "before": a, "after": b} for p, a, b in zip(prompts, before, after, strict=True)]
        stage.append("held_out.jsonl", rows)
        stage.append("departures.jsonl", tokens)
        return rows


def figures(rows: Sequence[Measured]) -> dict[str, Any]:
    """The verdict's figures from the rows of `Examiner.verdict`."""
    result: dict[str, Any] = {"prompts": len(rows), "examples": rows[:EXAMPLES_SHOWN]}
    if not rows:
        return result
    keys = conversation_keys(row["prompt"] for row in rows)
    before, after = (columns_of([row[side] for row in rows]) for side in SIDES)
    theirs, ours = ([row[side]["reply"] for row in rows] for side in SIDES)
    for side, columns in zip(SIDES, (before, after), strict=True):
        result |= {name if name == "kl" else f"{name}_{side}": mean for name, mean in means_of(columns).items()}
    for score, prefix in (("reward", ""), ("judge", "judge_")):
        if score in after:
            wins = win_rate(credit(np.subtract(after[score], before[score])).tolist(), ours, theirs, keys)
            result |= {prefix + name: figure for name, figure in asdict(wins).items() if name != "pairs"}
    if "reward" in after and len(set(keys)) > 1:
        _, result["gain_low"], result["gain_high"] = mean_interval(np.subtract(after["reward"], before["reward"]), keys)
    return result
