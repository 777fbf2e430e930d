"""What a finished stage achieved, as metrics and in words. No torch is needed to read one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from rlhf.runs.folder import StageFolder


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished stage. All but `model` is also in its summary.json."""

    title: ClassVar[str]
    model: Path
    seconds: float
    data: dict[str, Any]  # rows read, kept, dropped and shortened, and each split's size
    checkpoint: dict[str, int] | None = None  # the step that was `kept`, of those `planned`, if validation chose it

    @classmethod
    def of(cls, stage: StageFolder) -> Self:
        summary = stage.summary()
        return cls(model=stage.model, **{each.name: summary[each.name] for each in fields(cls) if each.name in summary})

    def findings(self) -> list[str]:
        """The metrics in sentences, the main one first. They quote none of the data."""
        raise NotImplementedError

    def _early_checkpoint(self) -> list[str]:
        if not self.checkpoint or self.checkpoint["kept"] == self.checkpoint["planned"]:
            return []
        return [
            "The model is from step {kept} of {planned}, where the validation loss was lowest.".format(
                **self.checkpoint
            )
        ]

    def examples_shown(self) -> list[str]:
        return []


@dataclass(frozen=True, kw_only=True)
class SFTResult(Result):
    """Loss is in nats for each held-out assistant token. The metrics are None if no row was held out."""

    title = "Supervised fine-tuning"

    rows: int = 0
    loss: float | None = None
    perplexity: float | None = None
    loss_before: float | None = None
    perplexity_before: float | None = None

    def findings(self) -> list[str]:
        if self.perplexity is None or self.perplexity_before is None:
            return ["No row was held out, so there is no held-out loss. Add rows or set eval_data."]
        return [
            f"Held-out loss went from {self.loss_before:.2f} to {self.loss:.2f}, "
            f"and perplexity from {self.perplexity_before:.1f} to {self.perplexity:.1f}, on {self.rows:,} rows.",
            *self._early_checkpoint(),
        ]


@dataclass(frozen=True, kw_only=True)
class RewardResult(Result):
    """Metrics on the test pairs that have a winner, with 95% intervals; None if there are no such pairs."""

    title = "Reward model"

    pairs: int
    accuracy: float | None = None
    low: float | None = None
    high: float | None = None
    tie_rate: float | None = None  # pairs given equal scores, which count a half
    length_rule: str | None = None  # longer or shorter: whichever wins more training pairs
    length_baseline: float | None = None
    lead_low: float | None = None  # accuracy minus the length baseline, paired
    lead_high: float | None = None
    log_loss: float | None = None
    calibration_error: float | None = None
    calibration: list[dict[str, float]] = field(default_factory=list)
    length_bias: list[dict[str, float]] = field(default_factory=list)
    explained_by_length: float | None = None  # the fraction of the variance in score differences
    negatives: dict[str, dict[str, float]] = field(default_factory=dict)  # accuracy against each kind of spoiled reply
    temperature: float  # a score is (the head's output - offset) / temperature
    offset: float
    beats_chance: bool  # on validation and test pairs together
    beats_length: bool

    def findings(self) -> list[str]:
        lines = ["No test pair has a winner, so there is no accuracy. Add comparisons or set eval_data."]
        if self.pairs:
            lines = accuracy_in_words(vars(self), "test pairs")
        if self.negatives:
            kinds = (f"{kind.replace('_', '-')} {each['accuracy']:.0%}" for kind, each in self.negatives.items())
            lines.append(f"How often the preferred reply beats a spoiled one: {', '.join(kinds)}.")
        if self.explained_by_length is not None:
            lines.append(f"Length explains {self.explained_by_length:.0%} of the differences between its scores.")
        lines += self._early_checkpoint()
        if not self.beats_chance:
            lines.append("This reward model cannot be told from chance.")
        elif not self.beats_length:
            lines.append("This reward model does no better than length alone, as far as the test pairs show.")
        return lines


def accuracy_in_words(metrics: Mapping[str, Any], kind: str) -> list[str]:
    sentences = [
        'Accuracy {accuracy:.1%} ({low:.1%} to {high:.1%}) on {pairs:,} {}; "the {length_rule} reply wins" gets '
        "{length_baseline:.1%}.",
        "Lead over length {lead_low:+.1%} to {lead_high:+.1%}; log loss {log_loss:.3f} (chance is 0.693); "
        "calibration error {calibration_error:.3f}.",
    ]
    return [sentence.format(kind, **metrics) for sentence in sentences]


def share_range(share: float, low: float, high: float) -> str:
    return f"{share:.0%} ({low:.0%} to {high:.0%})"
