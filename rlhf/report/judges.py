"""A stage's own win rates as judgements, with its judge and its reward described for someone who knows no RL."""

from collections.abc import Iterator
from typing import Any, Literal

from rlhf.report.judgement import HeadToHead, Judgement
from rlhf.report.stages import StageView
from rlhf.report.words import counted
from rlhf.runs.results.policy import Matchup, PolicyResult

KINDS = {
    "function": "a Python function",
    "language model": "a language model that is asked for its opinion",
    "reward model": "a reward model (a network that scores replies)",
    "ensemble of reward models": "a group of reward models (networks that score replies)",
}
FLATTERY = "Training aimed at this very score, so a win by it can flatter: read the replies, or ask people."
SAME_DATA = "DPO learnt from the same comparisons, so this is not an independent opinion."


def automatic_judgements(policy: StageView, result: PolicyResult) -> list[Judgement]:
    """The judge's before the training reward's."""
    if result.unchanged:
        return []
    ranked: tuple[Literal["judge", "reward"], ...] = ("judge", "reward")
    matches = {by: [HeadToHead(m, _count(result, m)) for m in result.matchups() if m.by == by] for by in ranked}
    return [Judgement(by, matches[by], list(_who(policy, result, by))) for by in ranked if matches[by]]


def _count(result: PolicyResult, matchup: Matchup) -> str:
    count = result.prompts - result.unjudged * (matchup.by == "judge")
    if matchup.opponent == "start" and result.against_start:
        count = result.against_start["pairs"]
    return counted(count, "held-out prompt")


def _who(policy: StageView, result: PolicyResult, by: str) -> Iterator[str]:
    if not (scorers := result.scorers.get(by)):
        yield f"The run's {'judge' if by == 'judge' else 'training reward'}, a program; the run does not record which."
    elif len(scorers) > 1:
        yield f"A weighted sum of {len(scorers)} scores."
    for scorer in scorers or []:
        yield from _scorer(scorer)
    if policy.kind == "dpo" and any(_shares_data(policy, scorer["name"]) for scorer in scorers or []):
        yield SAME_DATA
    yield "No person judged these replies."
    if by == "reward":
        yield FLATTERY
    elif result.unjudged:
        yield f"It gave no verdict on {result.unjudged:,} of the {result.prompts:,} prompts."


def _shares_data(policy: StageView, judge: str) -> bool:
    rewards = (stage for stage in policy.folder.versions("reward") if stage.kind and stage.short_name == judge)
    return any(stage.settings()["inputs"]["data"] == policy.inputs["data"] for stage in rewards)


def _scorer(scorer: dict[str, Any]) -> Iterator[str]:
    yield f"\u201c{scorer['name']}\u201d is {KINDS.get(scorer['kind'], scorer['kind'])}."
    if "beats_chance" not in scorer:
        if "reward model" in scorer["kind"]:
            yield "It was trained elsewhere, on data that this run does not record."
        return
    subject = "Its first member" if scorer["kind"].startswith("ensemble") else "It"
    rows = counted(scorer["trained_on"], "comparison") if scorer["trained_on"] else "comparisons"
    tested = ""
    if scorer["accuracy"] is not None:
        pairs = counted(scorer["pairs"], "validation and test pair")
        tested = f", and picks the preferred reply in {scorer['accuracy']:.0%} of {pairs}"
    yield f"{subject} learnt from {rows} of replies{tested}."
    if not scorer["beats_chance"]:
        yield "That cannot be told from guessing, so its opinion means little."
    elif not scorer["beats_length"]:
        yield "That is not clearly better than going by length alone."
