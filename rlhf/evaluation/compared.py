"""What a comparison of policies found."""

from dataclasses import asdict, dataclass
from typing import Any

from rlhf.data.records import Candidates, Comparison
from rlhf.data.tally import Tally
from rlhf.evaluation.win_rates import WinRate
from rlhf.ratings.leaderboard import Rating
from rlhf.rewards.pairwise import counts_in_words


@dataclass(frozen=True)
class Standing:
    """One model's metrics. Tokens, KL and perplexity are the first model's."""

    name: str
    wins: WinRate | None  # against the first model
    length: float
    unfinished: float
    empty: float
    repetition: float
    diversity: float
    perplexity: float
    kl: float | None = None  # None for the first model, and under another tokenizer; a bound for best-of-n
    score: float | None = None  # the judge's mean, if it gives scores
    score_low: float | None = None
    score_high: float | None = None
    reward: float | None = None  # the mean, if a reward was given
    reward_low: float | None = None
    reward_high: float | None = None
    toxicity: float | None = None
    toxicity_low: float | None = None
    toxicity_high: float | None = None


@dataclass(frozen=True)
class Compared:
    models: list[Standing]
    ratings: list[Rating]  # best first
    verdicts: list[Comparison | Candidates]  # a pair that got no verdict has no ranks
    judge: dict[str, Any]  # its name, the models that were trained against it, and a pairwise one's counts
    sampling: dict[str, Any]
    prompts: Tally
    unchecked: list[str]  # models trained here whose training prompts are not known, being outside their runs

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the metrics."""
        judge = self.judge
        notes = [
            f"{name} was trained against this judge, so its wins may be the judge's blind spots. Use another judge."
            for name in judge["trained_against"]
        ]
        notes += [
            f"{name} has no record of the prompts that it was trained on, so they could not be left out."
            for name in self.unchecked
        ]
        notes += [
            f"{each.name} has no win rate at equal length: too few of its replies are longer, or too few shorter, "
            "than the first model's."
            for each in self.models
            if each.wins and each.wins.controlled_win_rate is None
        ]
        return [*notes, f"The judge: {counts_in_words(judge)}"] if judge.get("asked") else notes

    def as_dict(self) -> dict[str, Any]:
        """First, the wins of the last model against the first."""
        wins = self.models[-1].wins
        return (asdict(wins) if wins else dict.fromkeys(WinRate.__dataclass_fields__)) | {
            "ratings": list(map(asdict, self.ratings)),
            "models": list(map(asdict, self.models)),
            "judge": self.judge,
            "sampling": self.sampling,
            "prompts": self.prompts.as_dict(),
            "notes": self.notes,
        }
