"""What a PPO run achieved, in figures and in words."""

from dataclasses import dataclass, field
from typing import Any

from rlhf.data.records import Prompt
from rlhf.trainers.base import Result

SHOWN_CHARACTERS = 300
LENGTH_CHANGE = 2  # times, either way, that the verdict remarks on


@dataclass(frozen=True, kw_only=True)
class PPOResult(Result):
    """The policy (after) against the reference (before) on test prompts, with 95% intervals; None if there are none."""

    prompts: int
    win_rate: float | None = None  # by the training reward; equal rewards count a half
    low: float | None = None
    high: float | None = None
    reward_before: float | None = None
    reward_after: float | None = None
    gain_low: float | None = None  # of the mean reward, paired by prompt
    gain_high: float | None = None
    kl: float | None = None  # nats a reply
    length_before: float | None = None  # tokens
    length_after: float | None = None
    finished_before: float | None = None  # share of replies that stopped in time
    finished_after: float | None = None
    judge_win_rate: float | None = None
    judge_low: float | None = None
    judge_high: float | None = None
    cautions: list[str] = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)  # the first rows of held_out.jsonl

    def describe(self) -> list[str]:
        if self.low is None or self.high is None:
            return [
                "ppo: no prompt was held out, so there is no verdict. Add prompts or set eval_data.",
                *self.cautions,
            ]
        lines = []
        for row in self.examples:
            lines += ["", f"  Held out: {_line(row['prompt'])}"]
            lines += [f"  {side.title():>8}: {_line(row[side]['reply'])}" for side in ("before", "after")]
        verdict = "better than" if self.low > 0.5 else "worse than" if self.high < 0.5 else "not clearly better than"
        lines += [
            "",
            f"ppo: by its training reward, the policy is {verdict} the reference. It wins {self.win_rate:.0%} "
            f"({self.low:.0%} to {self.high:.0%}) of {self.prompts:,} held-out prompts.",
            f"  Reward {self.reward_before:.2f} -> {self.reward_after:.2f} at a KL of {self.kl:.1f}; "
            f"length {self.length_before:.0f} -> {self.length_after:.0f} tokens; "
            f"{self.finished_before:.0%} -> {self.finished_after:.0%} stop in time.",
        ]
        if self.judge_win_rate is not None:
            lines.append(
                f"  By the judge it wins {self.judge_win_rate:.0%} ({self.judge_low:.0%} to {self.judge_high:.0%})."
            )
        lengths = [self.length_before or 1, self.length_after or 1]
        if max(lengths) > LENGTH_CHANGE * min(lengths):
            lines.append(
                "  So large a change of length often means that the reward is being exploited: read the replies."
            )
        return lines + [f"  {caution}" for caution in self.cautions]


def _line(text: Prompt) -> str:
    words = " ".join((text if isinstance(text, str) else text[-1]["content"]).split())
    return words if len(words) <= SHOWN_CHARACTERS else words[:SHOWN_CHARACTERS] + "..."
