"""A policy against its reference, on prompts that neither was trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhf.config import PPOConfig
from rlhf.data.records import Prompt
from rlhf.data.splits import split_key
from rlhf.engine.policy import Policy
from rlhf.engine.sampler import Sample, sample
from rlhf.evaluation.intervals import credit, mean_interval, share_interval
from rlhf.rewards.weighted import Term, weighted_sum

STREAM = 1  # keeps these draws apart from training's


def reply_text(prompt: Prompt, drawn: Sample) -> str:
    """A chat reply as data holds it, without the space around it. A continuation keeps its own."""
    return drawn.text if isinstance(prompt, str) else drawn.text.strip()


def answers(
    reference: Policy,
    policy: Policy,
    prompts: Sequence[tuple[Prompt, list[int]]],
    terms: Sequence[Term],
    judge: Term | None,
    config: PPOConfig,
) -> list[dict[str, Any]]:
    """For each prompt, one reply from each model: `before` and `after`, with their scores."""
    places = policy.machine.share(range(len(prompts)))
    texts, ids = [prompts[at][0] for at in places], [prompts[at][1] for at in places]
    rows: list[dict[str, Any]] = [{"prompt": text} for text in texts]
    for side, (name, model) in enumerate({"before": reference, "after": policy}.items()):
        keys = [(config.seed, STREAM, side, at) for at in places]
        drawn = sample(model, ids, keys, 1, config.max_new_tokens, config.temperature)
        replies = [reply_text(text, each) for text, each in zip(texts, drawn, strict=True)]
        columns = {
            "reply": replies,
            "reward": weighted_sum(terms, texts, replies).tolist(),
            "length": [len(each.log_probs) for each in drawn],
            "finished": [each.finished for each in drawn],
        }
        if judge:
            columns["judge"] = (judge.weight * judge(texts, replies)).tolist()
        if model is policy:
            passages = [each.passage for each in drawn]
            own, other = (each.log_probs_of(passages, config.temperature) for each in (policy, reference))
            columns["kl"] = [(a - b)[:, 0].sum().item() for a, b in zip(own, other, strict=True)]
        for at, row in enumerate(rows):
            row[name] = {column: values[at] for column, values in columns.items()}
    return policy.machine.gather(rows)


def figures(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The verdict's figures from `answers`."""
    if not rows:
        return {"prompts": 0}
    keys = [split_key(row["prompt"]) for row in rows]

    def column(side: str, name: str) -> np.ndarray:
        return np.array([row[side][name] for row in rows], dtype=float)

    gains = column("after", "reward") - column("before", "reward")
    wins, gain = share_interval(credit(gains), keys), mean_interval(gains, keys)
    result = {"prompts": len(rows), "win_rate": wins.mean, "low": wins.low, "high": wins.high}
    result["kl"] = float(column("after", "kl").mean())
    if len(set(keys)) > 1:
        result |= {"gain_low": gain.low, "gain_high": gain.high}
    for side in ("before", "after"):
        result |= {f"{name}_{side}": float(column(side, name).mean()) for name in ("reward", "length", "finished")}
    if "judge" in rows[0]["after"]:
        judged = share_interval(credit(column("after", "judge") - column("before", "judge")), keys)
        result |= {"judge_win_rate": judged.mean, "judge_low": judged.low, "judge_high": judged.high}
    return result
