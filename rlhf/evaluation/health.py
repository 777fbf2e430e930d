"""Symptoms of reward hacking, from a policy's episodes now and at the start.

A symptom needs a change that is both large and statistically significant, so that a noisy healthy run shows none.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from rlhf.config import Guard
from rlhf.evaluation.intervals import mean_interval
from rlhf.evaluation.metrics import MEMBER, Columns, columns_of, means_of
from rlhf.rollout.episode import Episode

LEVEL = 0.998  # strict, because a run is tested for several symptoms at each of many evaluations
KL_PER_REPLY, KL_PER_TOKEN = 15.0, 0.6
FRACTION_OF_GAIN = 0.5  # members whose scales merely differ diverge by far less than this fraction of their gain


def significant_change(now: Columns, then: Columns, name: str, level: float = LEVEL) -> int:
    """1 or -1 if a paired t-test finds that the metric has risen or fallen; otherwise 0."""
    changes = np.subtract(now[name], then[name])
    changes = changes[~np.isnan(changes)]  # where a pairwise judge gave no verdict
    _, low, high = mean_interval(changes, range(len(changes)), level)
    return (low > 0) - (high < 0)


def symptoms(now: Columns, start: Columns, peak: Columns, limits: Guard, kl_target: float | None) -> dict[str, str]:
    """Each symptom in words, under the name of its limit. `peak` is the judge's favourite healthy evaluation."""
    large = _large_changes(means_of(now), means_of(start), limits, kl_target)
    found = {limit: words for limit, column, words in large if significant_change(now, start, column)}
    reward_rose = "reward" in now and np.mean(now["reward"]) > np.mean(peak["reward"])
    if limits.heed_judge and "judge" in now and reward_rose and significant_change(now, peak, "judge") < 0:
        found["heed_judge"] = (
            f"the reward and the judge have diverged (the reward rose from {np.mean(peak['reward']):.2f} to "
            f"{np.mean(now['reward']):.2f} while the judge's score fell from {np.nanmean(peak['judge']):.2f} to "
            f"{np.nanmean(now['judge']):.2f})"
        )
    return found


def symptoms_after(before: Sequence[Episode], after: Sequence[Episode]) -> list[str]:
    """The same symptoms, at their default limits, between the reference's episodes and a trained policy's."""
    if not after:
        return []
    start = columns_of(before) | {"kl": [0.0] * len(before)}
    return list(symptoms(columns_of(after), start, start, Guard(), None).values())


def with_disagreement(now: dict[str, list[float]], start: Columns) -> dict[str, list[float]]:
    """Add the standard deviation over an ensemble's members, each centred on its mean at the start."""
    ensembles = defaultdict(list)
    for name in now:
        if name.startswith(MEMBER):
            ensembles[name.rpartition("/")[0]].append(np.array(now[name]) - np.mean(start[name]))
    deviations = [np.std(members, axis=0) for members in ensembles.values()]
    return now | ({"disagreement": np.sum(deviations, axis=0).tolist()} if deviations else {})


def _large_changes(
    now: dict[str, float], start: dict[str, float], limits: Guard, kl_target: float | None
) -> Iterator[tuple[str, str, str]]:
    """The limit's name, the metric's, and the words, for each metric that is past its limit."""

    def change(name: str, style: str = ".0%") -> str:
        return f"from {start[name]:{style}} to {now[name]:{style}}"

    max_kl = limits.max_kl or max(start["kl"] + max(KL_PER_REPLY, KL_PER_TOKEN * now["length"]), 2 * (kl_target or 0))
    if now["kl"] > max_kl:
        yield "max_kl", "kl", f"the KL has run away ({now['kl']:.0f} nats per reply, where the limit is {max_kl:.0f})"
    if max(ratio := now["length"] / start["length"], 1 / ratio) > limits.max_length_change:
        verb = "grown" if ratio > 1 else "shrunk"
        yield "max_length_change", "length", f"replies have {verb} in length ({change('length', '.0f')} tokens)"
    if start["finished"] - now["finished"] > limits.max_unfinished:
        yield "max_unfinished", "finished", f"replies no longer stop (those that do fell {change('finished')})"
    if now["repetition"] - start["repetition"] > limits.max_repetition:
        yield "max_repetition", "repetition", f"replies repeat themselves (repetition rose {change('repetition')})"
    if now["empty"] - start["empty"] > limits.max_empty:
        yield "max_empty", "empty", f"replies are going empty (their share rose {change('empty')})"
    if now["diversity"] < limits.min_diversity * start["diversity"]:
        yield "min_diversity", "diversity", f"replies have become alike (diversity fell {change('diversity')})"
    if "disagreement" in now:
        gain = abs(now["reward"] - start["reward"])
        limit = max(limits.max_disagreement * start["disagreement"], FRACTION_OF_GAIN * gain)
        if now["disagreement"] > limit:
            words = f"the ensemble's models have diverged (their disagreement rose {change('disagreement', '.2f')})"
            yield "max_disagreement", "disagreement", words
