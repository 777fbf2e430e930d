"""The results of DPO and PPO: a trained policy beside its reference, as metrics and in words."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rlhf.data.messages import excerpt
from rlhf.runs.results.base import Result, accuracy_in_words, share_range

SHOWN_CHARACTERS = 300
LENGTH_CHANGE = 2  # times, either way, that the verdict remarks on
JUDGES = {"judge": "the judge", "reward": "its training reward"}
OPPONENTS = {"reference": "the reference", "start": "the untouched model"}
OUTCOMES = {
    "better": "is better than",
    "worse": "is worse than",
    "unclear": "is not clearly better than",
    "length": "wins, but perhaps only by its length, against",
}


class Matchup(NamedTuple):
    opponent: str  # "reference" or "start"
    by: str  # "judge" or "reward"
    win_rate: float
    low: float
    high: float
    controlled_win_rate: Any  # these three are None if one side's replies are nearly always the longer
    controlled_low: Any
    controlled_high: Any

    @property
    def outcome(self) -> str:
        """A win counts only if it also holds at equal length."""
        if self.low > 0.5:
            return "better" if (self.controlled_low or 0) > 0.5 else "length"
        return "worse" if self.high < 0.5 else "unclear"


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
    max_new_tokens: int | None = None  # of these replies
    # Against the untouched model: a `Matchup`'s rates and `by`; its `length`, `finished` and `is_reference`.
    against_start: dict[str, Any] | None = None
    models: dict[str, str] = field(default_factory=dict)  # the short names of the "reference" and the "start"
    scorers: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # what the "reward" and the "judge" are
    guard: dict[str, Any] | None = None  # iterations, planned, stopped, ill_since, symptoms, kept, gained
    examples: list[dict[str, Any]] = field(default_factory=list)  # the first rows of held_out.jsonl

    def matchups(self) -> list[Matchup]:
        """The policy's win rates, with the one that decides the verdict first. A judge outranks the training reward."""
        prefixes = {"judge": "judge_", "reward": ""}
        rates = {by: [getattr(self, prefix + name) for name in Matchup._fields[2:]] for by, prefix in prefixes.items()}
        matchups = [Matchup("reference", by, *each) for by, each in rates.items() if each[0] is not None]
        if (start := self.against_start) and not start["is_reference"]:
            matchups.insert(1, Matchup("start", *(start[name] for name in Matchup._fields[1:])))
        return matchups

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        """Better needs a win over the reference that length does not explain, and a win over the untouched model."""
        if self.unchanged or not (matchups := self.matchups()):
            return "unclear"
        outcomes = {each.opponent: each.outcome for each in matchups if each.by == matchups[0].by}
        if "worse" in outcomes.values():
            return "worse"
        return "better" if outcomes["reference"] == "better" and outcomes.get("start") != "unclear" else "unclear"

    @property
    def unchanged(self) -> bool:
        """Whether the guard returned the model that the stage began with."""
        return bool(self.guard and not self.guard["kept"])

    def _headline(self) -> str:
        if self.unchanged:
            return "No healthy checkpoint beat the starting model, so the stage's model is that model, unchanged."
        matchups = self.matchups()
        results = [
            f"{OUTCOMES[each.outcome]} {OPPONENTS[each.opponent]}" for each in matchups if each.by == matchups[0].by
        ]
        then = " It is an early checkpoint of a run that then went wrong." * bool(self.guard and self.guard["symptoms"])
        by = f"By {JUDGES[matchups[0].by]}, on {self.prompts:,} held-out prompts"
        return f"{by}, the policy {', and '.join(results)}.{then}"

    def _wins(self) -> Iterator[str]:
        for each in self.matchups():
            against = f" against {OPPONENTS['start']}" * (each.opponent == "start")
            yield f"By {JUDGES[each.by]} it wins {share_range(*each[2:5])}{against}{_at_equal_length(each)}."
        if self.unjudged:
            yield f"The judge gave no verdict on {self.unjudged:,} of the prompts, which its win rate leaves out."

    def _guarding(self, stage: str, unit: str, remedies: str) -> Iterator[str]:
        if not (guard := self.guard):
            return
        if symptoms := guard["symptoms"]:
            ended = "stopped the run" if guard["stopped"] else "found the policy unhealthy"
            when = f"{unit} {guard['iterations']} of {guard['planned']}"
            yield f"The guard {ended} at {when}: {'; '.join(symptoms.values())}."
        if guard["kept"]:
            yield f"The model is the best healthy checkpoint, from {unit} {guard['kept']} of {guard['iterations']}."
            if not guard["gained"] and self.verdict != "better":
                yield "No checkpoint clearly beat the starting model. More iterations or a better reward may help."
        if symptoms:
            limits = ", ".join(f"{stage}.guard.{limit}" for limit in symptoms)
            yield f"What helps: {remedies}. If the change is what you want, set {limits}."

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
    symptoms: list[str] = field(default_factory=list)  # those that the guard looks for, in the final evaluation

    @property
    def accuracy(self) -> float | None:
        return self.comparisons.get("accuracy")

    def findings(self) -> list[str]:
        lines, remedies = (
            [self._headline()],
            "a higher beta, a lower learning_rate, or SFT on the preferred replies first",
        )
        if not self.unchanged:
            lines += self._wins()
            if self.comparisons["pairs"]:
                ranking, *more = accuracy_in_words(self.comparisons, "held-out pairs")
                lines += [f"Its log-ratio as a reward model: {ranking[0].lower()}{ranking[1:]}", *more]
            lines += self._costs() if self.prompts else []
        lines += [*self._early_checkpoint(), *self._guarding("dpo", "step", remedies)]
        return lines + [f"What helps: {remedies}."] * bool(
            self.symptoms and not (self.guard and self.guard["symptoms"])
        )

    def _headline(self) -> str:
        unhealthy = f"The policy is unhealthy: {'; '.join(self.symptoms)}." if self.symptoms else ""
        if self.judge_win_rate is not None or self.unchanged:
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
    cautions: list[str] = field(default_factory=list)

    def findings(self) -> list[str]:
        lines = [self._headline()]
        if self.prompts and not self.unchanged:
            lines += [*self._wins(), *self._costs()]
        if self.pretrain_perplexity_after is not None and not self.unchanged:
            before, after = self.pretrain_perplexity_before, self.pretrain_perplexity_after
            lines.append(f"Perplexity on held-out pretrain_data went from {before:.1f} to {after:.1f}.")
        remedies = "a reward that does not pay for this, a higher kl.coefficient or a lower learning_rate"
        return [*lines, *self._guarding("ppo", "iteration", remedies), *self.cautions]

    def _headline(self) -> str:
        if self.prompts or self.unchanged:
            return super()._headline()
        return "No prompt was held out, so there is no verdict. Add prompts or set eval_data."


def _at_equal_length(matchup: Matchup) -> str:
    if matchup.controlled_win_rate is None:
        return "; that cannot be told apart from a change of length" * (matchup.low > 0.5)
    explained = ", so length may explain the win" if matchup.outcome == "length" else ""
    return f", and {share_range(*matchup[5:])} at equal length{explained}"
