"""One judge's opinion of the final model: its win rates, and who that judge is."""

from dataclasses import dataclass
from typing import Literal

from rlhf.runs.results.policy import Matchup


@dataclass(frozen=True)
class HeadToHead:
    """A matchup, with how much evidence is behind it."""

    matchup: Matchup
    count: str  # such as "60 votes on 45 prompts"
    has_replies: bool = True  # without them, nothing is known about length

    @property
    def outcome(self) -> str:
        outcome = self.matchup.outcome
        return "better" if outcome == "length" and not self.has_replies else outcome


@dataclass(frozen=True)
class Judgement:
    by: Literal["people", "judge", "reward"]
    matches: list[HeadToHead]  # against the reference first
    who: list[str]  # sentences

    @property
    def verdict(self) -> str:
        """The rule of `PolicyResult.verdict`. People may have voted against only one of the two opponents."""
        outcomes = [each.outcome for each in self.matches]
        if "worse" in outcomes:
            return "worse"
        return "better" if outcomes[0] == "better" and "unclear" not in outcomes else "unclear"
