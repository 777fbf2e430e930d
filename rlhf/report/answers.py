"""The held-out replies side by side, and who won each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlhf.evaluation.intervals import credit
from rlhf.runs.folder import LogRow
from rlhf.runs.results.policy import PolicyResult

SHOWN = 4  # of each group, before the rest is folded away


@dataclass(frozen=True)
class Answers:
    """In a row, the policy's reply is "after", the reference's "before" and the untouched model's "start"."""

    rows: Sequence[LogRow]
    score: str | None  # "judge" or "reward", whichever decides the verdict
    pairwise: bool  # the judge's scores are then shares of a win, and the start's is against the policy

    @classmethod
    def of(cls, result: PolicyResult, rows: Sequence[LogRow]) -> Self:
        score = next((name for name in ("judge", "reward") if name in rows[0]["after"]), None)
        return cls(rows, score, score == "judge" and _is_pairwise(result, rows))

    def lead(self, row: LogRow, side: str, score: str | None = None) -> float | None:
        """The policy's over that side, or None if there is no verdict."""
        if not (score := score or self.score) or side not in row or (theirs := row[side][score]) is None:
            return None
        return 1 - 2 * theirs if self.pairwise and score == "judge" else row["after"][score] - theirs

    def sample(self) -> Sequence[LogRow]:
        """The first rows are a fair sample, since held-out prompts are in order of their hash."""
        return self.rows[:SHOWN] if self.score else self.rows

    def groups(self) -> dict[str, list[LogRow]]:
        """Every row once, by its result against the reference, with the widest margins first."""
        groups: dict[str, list[LogRow]] = {"lost": [], "won": [], "tied": [], "unjudged": []}
        for row in sorted(self.rows, key=lambda row: -abs(self.lead(row, "before") or 0)):
            lead = self.lead(row, "before")
            groups["unjudged" if lead is None else "won" if lead > 0 else "lost" if lead < 0 else "tied"].append(row)
        return groups if self.score else {}

    def share(self, row: LogRow, side: str, score: str) -> float | None:
        """The policy's share of the win, as its win rate counts it."""
        if (lead := self.lead(row, side, score)) is None:
            return None
        return (lead + 1) / 2 if self.pairwise and score == "judge" else float(credit(lead))


def _is_pairwise(result: PolicyResult, rows: Sequence[LogRow]) -> bool:
    """A run does not record it. Shares sum to 1 in every row, and their mean is the win rate."""

    def judged(side: str) -> np.ndarray:
        return np.array([row[side]["judge"] for row in rows], dtype=float)

    sums = judged("after") + judged("before")
    if not np.allclose(sums[~np.isnan(sums)], 1):
        return False
    if "start" in rows[0] and result.against_start:
        return bool(np.isclose(1 - np.nanmean(judged("start")), result.against_start["win_rate"]))
    return bool(np.isclose(np.nanmean(judged("after")), result.judge_win_rate or 0))
