"""The signs that a policy is exploiting its reward, from its replies now and at the start.

A sign needs a change that is both large and beyond chance, so that a noisy healthy run shows none.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from rlhf.config import Guard
from rlhf.evaluation.intervals import mean_interval
from rlhf.evaluation.metrics import MEMBER, Columns, Measured, columns_of, means_of

LEVEL = 0.998  # strict, because a run is tested for several signs at each of many checks
KL_A_REPLY, KL_A_TOKEN = 15.0, 0.6
SHARE_OF_GAIN = 0.5  # members whose scales merely differ part by far less of what they all gain


def clear_change(now: Columns, then: Columns, name: str, level: float = LEVEL) -> int:
    """1 or -1 if the column has risen or fallen beyond chance, reply by reply; otherwise 0."""
    changes = np.subtract(now[name], then[name])
    _, low, high = mean_interval(changes, range(len(changes)), level)
    return (low > 0) - (high < 0)


def symptoms(now: Columns, start: Columns, peak: Columns, limits: Guard, kl_target: float | None) -> dict[str, str]:
    """Each sign in words, under the name of its limit. `peak` is the healthy check that the judge liked best."""
    signs = _large_changes(means_of(now), means_of(start), limits, kl_target)
    found = {limit: words for limit, column, words in signs if clear_change(now, start, column)}
    reward_rose = "reward" in now and np.mean(now["reward"]) > np.mean(peak["reward"])
    if limits.heed_judge and "judge" in now and reward_rose and clear_change(now, peak, "judge") < 0:
        found["heed_judge"] = (
            f"the reward and the judge have parted (the reward rose from {np.mean(peak['reward']):.2f} to "
            f"{np.mean(now['reward']):.2f} while the judge's score fell from {np.mean(peak['judge']):.2f} to "
            f"{np.mean(now['judge']):.2f})"
        )
    return found


def symptoms_after(rows: Sequence[Measured]) -> list[str]:
    """The same signs, at their default limits, in rows of replies before and after training."""
    if not rows:
        return []
    start, now = (columns_of([{"kl": 0.0} | row[side] for row in rows]) for side in ("before", "after"))
    return list(symptoms(now, start, start, Guard(), None).values())


def with_disagreement(now: dict[str, list[float]], start: Columns) -> dict[str, list[float]]:
    """Adds the deviation among an ensemble's members, each less its mean at the start, so that no offset counts."""
    ensembles = defaultdict(list)
    for name in now:
        if name.startswith(MEMBER):
            ensembles[name.rpartition("/")[0]].append(np.array(now[name]) - np.mean(start[name]))
    deviations = [np.std(members, axis=0) for members in ensembles.values()]
    return now | ({"disagreement": np.sum(deviations, axis=0).tolist()} if deviations else {})


def _large_changes(
    now: dict[str, float], start: dict[str, float], limits: Guard, kl_target: float | None
) -> Iterator[tuple[str, str, str]]:
    """The limit, the column and the words for each figure that is past its limit."""

    def change(name: str, style: str = ".0%") -> str:
        return f"from {start[name]:{style}} to {now[name]:{style}}"

    most_kl = limits.max_kl or max(start["kl"] + max(KL_A_REPLY, KL_A_TOKEN * now["length"]), 2 * (kl_target or 0))
    if now["kl"] > most_kl:
        yield "max_kl", "kl", f"the KL has run away ({now['kl']:.0f} nats a reply, where the limit is {most_kl:.0f})"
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
        most = max(
            limits.max_disagreement * start["disagreement"], SHARE_OF_GAIN * abs(now["reward"] - start["reward"])
        )
        if now["disagreement"] > most:
            words = f"the ensemble's models have parted (their disagreement rose {change('disagreement', '.2f')})"
            yield "max_disagreement", "disagreement", words
