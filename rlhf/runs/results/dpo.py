"""What a DPO run achieved: how its log-ratio ranks held-out replies, and what its own replies are like."""

from dataclasses import dataclass, field
from typing import Any

from rlhf.runs.results.policy import PolicyResult
from rlhf.runs.results.base import accuracy_in_words


@dataclass(frozen=True, kw_only=True)
class DPOResult(PolicyResult):
    title = "DPO"

    comparisons: dict[str, Any]  # a reward model's metrics, for beta times the log-ratio
    symptoms: list[str] = field(default_factory=list)  # those that PPO's guard looks for

    @property
    def accuracy(self) -> float | None:
        return self.comparisons.get("accuracy")

    def findings(self) -> list[str]:
        lines = [self._headline(), *self._wins()]
        if self.comparisons["pairs"]:
            ranking, *more = accuracy_in_words(self.comparisons, "held-out pairs")
            lines += [f"Its log-ratio as a reward model: {ranking[0].lower()}{ranking[1:]}", *more]
        lines += self._costs() if self.prompts else []
        if self.symptoms:
            lines.append("What helps: a higher beta, a lower learning_rate, or SFT on the preferred replies first.")
        return lines

    def _headline(self) -> str:
        unhealthy = f"The policy is unhealthy: {'; '.join(self.symptoms)}." if self.symptoms else ""
        if self.judge_win_rate is not None:
            return f"{super()._headline()} {unhealthy}".strip()
        if not self.prompts:
            return "No held-out prompt was answered, so there is no verdict on the policy's replies."
        return (
            unhealthy
            or "The policy's replies show no sign of a collapse. No judge was named to say if they are better."
        )
