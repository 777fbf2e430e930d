"""A policy's replies to prompts that it was not trained on, with their scores; and the verdict's figures from them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rlhf.config import PPOConfig
from rlhf.data.messages import prompt_key
from rlhf.data.records import Prompt
from rlhf.data.splits import split_key
from rlhf.engine.policy import Policy
from rlhf.engine.sampler import Stream, sample
from rlhf.evaluation.answers import measured
from rlhf.evaluation.intervals import credit, mean_interval
from rlhf.evaluation.traits import Row, columns_of, means_of, with_traits
from rlhf.evaluation.wins import win_rate
from rlhf.rewards.weighted import Term, weighted_sum

SIDES = ("before", "after")


@dataclass(frozen=True)
class Examiner:
    reference: Policy
    terms: Sequence[Term]
    judge: Term | None
    config: PPOConfig

    def answers(
        self, policy: Policy, prompts: Sequence[tuple[Prompt, list[int]]], key: Sequence[int], *, loss: bool = False
    ) -> list[Row]:
        """A row for each prompt, on every rank. The same `key` gives a prompt the same luck."""
        with policy.whole():
            rows = policy.machine.gather(policy.machine.together(lambda: self._share(policy, prompts, key, loss)))
        return with_traits(rows, len({prompt_key(prompt) for prompt, _ in prompts}))

    def _share(
        self, policy: Policy, prompts: Sequence[tuple[Prompt, list[int]]], key: Sequence[int], loss: bool
    ) -> list[Row]:
        config, places = self.config, policy.machine.share(range(len(prompts)))
        texts, ids = [prompts[at][0] for at in places], [prompts[at][1] for at in places]
        keys = [(config.seed, *key, at) for at in places]
        drawn = sample(policy, ids, keys, 1, config.max_new_tokens, config.temperature)
        kl_at = None if policy is self.reference else config.temperature
        rows = measured(texts, drawn, self.reference, [each.passage for each in drawn], kl_at=kl_at, loss=loss)
        replies = [row["reply"] for row in rows]
        scores = {"reward": weighted_sum(self.terms, texts, replies)}
        if self.judge:
            scores["judge"] = weighted_sum([self.judge], texts, replies)
        return [row | {name: float(each[at]) for name, each in scores.items()} for at, row in enumerate(rows)]

    def before_and_after(self, policy: Policy, prompts: Sequence[tuple[Prompt, list[int]]]) -> list[Row]:
        """For each prompt, the reference's reply and the policy's, drawn independently."""
        models = enumerate((self.reference, policy))
        sides = [self.answers(model, prompts, (Stream.VERDICT, side), loss=True) for side, model in models]
        return [{"prompt": p, "before": a, "after": b} for (p, _), a, b in zip(prompts, *sides, strict=True)]


def figures(rows: Sequence[Row]) -> dict[str, Any]:
    """The verdict's figures from `before_and_after`."""
    result: dict[str, Any] = {"prompts": len(rows)}
    if not rows:
        return result
    keys = [split_key(row["prompt"]) for row in rows]
    before, after = (columns_of([row[side] for row in rows]) for side in SIDES)
    theirs, ours = ([row[side]["reply"] for row in rows] for side in SIDES)
    for side, columns in zip(SIDES, (before, after), strict=True):
        result |= {name if name == "kl" else f"{name}_{side}": mean for name, mean in means_of(columns).items()}
    for score, prefix in (("reward", ""), ("judge", "judge_")):
        if score in after:
            wins = win_rate(credit(np.subtract(after[score], before[score])).tolist(), ours, theirs, keys)
            result |= {prefix + name: figure for name, figure in asdict(wins).items() if name != "pairs"}
    if len(set(keys)) > 1:
        _, result["gain_low"], result["gain_high"] = mean_interval(np.subtract(after["reward"], before["reward"]), keys)
    return result
