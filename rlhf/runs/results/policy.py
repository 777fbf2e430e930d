"""The results of DPO and PPO: a trained policy beside its reference, as metrics and in words."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from rlhf.data.messages import excerpt
from rlhf.runs.results.base import Result, accuracy_in_words, share_range

SHOWN_CHARACTERS = 300
LENGTH_CHANGE = 2  # times, either way, that the verdict remarks on


@dataclass(frozen=True, kw_only=True)
class PolicyResult(Result):
    """The policy (after) against the reference (before) on test prompts, with 95% intervals; None if there are none."""

    prompts: int
    win_rate: float | None = None  # by the training reward; equal rewards count a half
    low: float | None = None
    high: float | None = None
    controlled_win_rate: float | None = None  # as if the replies were equally long
    controlled_low: float | None = None
    controlled_high: float | None = None
    judge_win_rate: float | None = None
    judge_low: float | None = None
    judge_high: float | None = None
    judge_controlled_win_rate: float | None = None
    judge_controlled_low: float | None = None
    judge_controlled_high: float | None = None
    unjudged: int = 0  # prompts on which a pairwise judge gave no verdict
    reward_before: float | None = None
    reward_after: float | None = None
    gain_low: float | None = None  # of the mean reward, paired by prompt
    gain_high: float | None = None
    kl: float | None = None  # nats per reply
    length_before: float | None = None  # tokens
    length_after: float | None = None
    finished_before: float | None = None  # fraction of replies that stopped in time
    finished_after: float | None = None
    diversity_before: float | None = None  # fraction of bigrams that are distinct
    diversity_after: float | None = None
    perplexity_before: float | None = None  # under the reference
    perplexity_after: float | None = None
    examples: list[dict[str, Any]] = field(default_factory=list)  # the first rows of held_out.jsonl

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        """By the judge, if there is one; else by the training reward."""
        low, high = (self.low, self.high) if self.judge_low is None else (self.judge_low, self.judge_high)
        if low is None or high is None or self.unchanged:
            return "unclear"
        return "better" if low > 0.5 else "worse" if high < 0.5 else "unclear"

    @property
    def unchanged(self) -> bool:
        """Whether the stage returned the starting model."""
        return False

    def _headline(self) -> str:
        words = "not clearly better" if self.verdict == "unclear" else self.verdict
        by = "its training reward" if self.judge_win_rate is None else "the judge"
        return f"By {by}, the policy is {words} than the reference, on {self.prompts:,} held-out prompts."

    def _wins(self) -> Iterator[str]:
        for prefix, by in (("judge_", "the judge"), ("", "its training reward")):
            plain, controlled = (
                [getattr(self, f"{prefix}{kind}{name}") for name in ("win_rate", "low", "high")]
                for kind in ("", "controlled_")
            )
            if plain[0] is not None:
                yield f"By {by} it wins {share_range(*plain)}{_at_equal_length(plain[1], *controlled)}."
        if self.unjudged:
            yield f"The judge gave no verdict on {self.unjudged:,} of the prompts, which its win rate leaves out."

    def _costs(self) -> Iterator[str]:
        if self.reward_after is None:
            yield f"Its replies are at a KL of {self.kl:.1f} from the reference."
        else:
            yield f"The reward went from {self.reward_before:.2f} to {self.reward_after:.2f}, at a KL of {self.kl:.1f}."
        changes = [f"Length went from {self.length_before:.0f} to {self.length_after:.0f} tokens"]
        changes.append(f"replies that stop in time from {self.finished_before:.0%} to {self.finished_after:.0%}")
        if self.diversity_after is not None:
            changes.append(f"diversity from {self.diversity_before:.0%} to {self.diversity_after:.0%}")
            changes.append(f"perplexity from {self.perplexity_before:.1f} to {self.perplexity_after:.1f}")
        yield "; ".join(changes) + "."
        lengths = [self.length_before or 1, self.length_after or 1]
        if max(lengths) > LENGTH_CHANGE * min(lengths):
            yield "So large a change of length often means that the reward is being exploited: read the replies."

    def examples_shown(self) -> list[str]:
        lines = []
        for row in self.examples:
            lines += ["", f"  Held out: {excerpt(row['prompt'], SHOWN_CHARACTERS)}"]
            lines += [
                f"  {side.title():>8}: {excerpt(row[side]['reply'], SHOWN_CHARACTERS)}" for side in ("before", "after")
            ]
        return [*lines, ""] if lines and not self.unchanged else []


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
        healthy = "The policy's replies show no sign of a collapse. No judge was named to say if they are better."
        return unhealthy or healthy


@dataclass(frozen=True, kw_only=True)
class PPOResult(PolicyResult):
    title = "PPO"

    pretrain_perplexity_before: float | None = None  # on the held-out part of pretrain_data
    pretrain_perplexity_after: float | None = None
    guard: dict[str, Any] | None = None  # iterations, planned, stopped, ill_since, symptoms, kept, gained
    cautions: list[str] = field(default_factory=list)

    @property
    def unchanged(self) -> bool:
        """Whether the guard returned the starting model."""
        return bool(self.guard and not self.guard["kept"])

    def findings(self) -> list[str]:
        lines = [self._headline()]
        if self.prompts and not self.unchanged:
            lines += [*self._wins(), *self._costs()]
        if self.pretrain_perplexity_after is not None and not self.unchanged:
            before, after = self.pretrain_perplexity_before, self.pretrain_perplexity_after
            lines.append(f"Perplexity on held-out pretrain_data went from {before:.1f} to {after:.1f}.")
        return [*lines, *self._guarding(), *self.cautions]

    def _headline(self) -> str:
        if self.unchanged:
            return "No healthy checkpoint beat the starting model, so the stage's model is that model, unchanged."
        if not self.prompts:
            return "No prompt was held out, so there is no verdict. Add prompts or set eval_data."
        then = " It is an early checkpoint of a run that then went wrong." * bool(self.guard and self.guard["symptoms"])
        return super()._headline() + then

    def _guarding(self) -> Iterator[str]:
        if not (guard := self.guard):
            return
        if symptoms := guard["symptoms"]:
            ended = "stopped the run" if guard["stopped"] else "found the policy unhealthy"
            yield (
                f"The guard {ended} at iteration {guard['iterations']} of {guard['planned']}: "
                f"{'; '.join(symptoms.values())}."
            )
        if guard["kept"]:
            yield f"The model is the best healthy checkpoint, from iteration {guard['kept']} of {guard['iterations']}."
            if not guard["gained"] and self.verdict != "better":
                yield "No checkpoint clearly beat the starting model. More iterations or a better reward may help."
        if symptoms:
            yield (
                "What helps: a reward that does not pay for this, a higher kl.coefficient or a lower learning_rate. "
                f"If the change is what you want, set {', '.join(f'ppo.guard.{limit}' for limit in symptoms)}."
            )


def _at_equal_length(plain_low: float, share: float | None, low: float, high: float) -> str:
    if share is None:
        return "; that cannot be told apart from a change of length" * (plain_low > 0.5)
    explained = ", so length explains the win" if plain_low > 0.5 > high else ""
    return f", and {share_range(share, low, high)} at equal length{explained}"
