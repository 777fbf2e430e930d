"""The top card: what beat what, how often, and who judged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rlhf.report.judgement import Judgement
from rlhf.report.judges import automatic_judgements
from rlhf.report.names import Model, models_of
from rlhf.report.people import people_judgement, remarks_on
from rlhf.report.stages import StageView
from rlhf.report.votes import VotesFile
from rlhf.runs.results.policy import DPOResult, PolicyResult, PPOResult

JUDGES = {"people": "people's votes", "judge": "an automatic judge", "reward": "the score it was trained on"}
OUTCOMES = {
    "better": "beats {}",
    "worse": "loses to {}",
    "unclear": "is not clearly better than {}",
    "length": "cannot be said to beat {}, since length may explain its lead",
}
UNCHANGED = "Training found no healthy improvement, so the result is the model that it began with, unchanged."
UNJUDGED = "Nothing has judged the final model's replies, so it is not known whether they are better."


@dataclass(frozen=True)
class Verdict:
    outcome: str  # better, worse or unclear
    headline: str
    judgements: list[Judgement]  # the one that decides comes first
    models: dict[str, Model]
    warnings: list[str]  # about the training
    remarks: list[str]  # about the files of votes

    @classmethod
    def of(cls, policy: StageView, result: PolicyResult, files: Sequence[VotesFile]) -> Self:
        models = models_of(policy)
        people = people_judgement(files, models)
        judgements = [*filter(None, [people]), *automatic_judgements(policy, result)]
        headline = _headline(judgements[0], models) if judgements else UNCHANGED if result.unchanged else UNJUDGED
        warnings = [UNCHANGED] * bool(result.unchanged and people) + list(_warnings(result, policy.unit))
        outcome = people.verdict if people else result.verdict
        return cls(outcome, headline, judgements, models, warnings, list(remarks_on(files, models)))


def _headline(judgement: Judgement, models: Mapping[str, Model]) -> str:
    opponents: dict[str, list[str]] = {}
    for each in judgement.matches:
        opponents.setdefault(each.outcome, []).append(models[each.matchup.opponent].words)
    clauses = [
        OUTCOMES[outcome].format((" and " if outcome in ("better", "worse") else " or ").join(names))
        for outcome, names in opponents.items()
    ]
    joint = ", but " if "better" in opponents else ", and "
    return f"According to {JUDGES[judgement.by]}, the final model {joint.join(clauses)}."


def _warnings(result: PolicyResult, unit: str) -> Iterator[str]:
    if (guard := result.guard) and guard["symptoms"]:
        when = f"{unit} {guard['iterations']} of {guard['planned']}"
        kept = f" The final model is an earlier, healthy copy, from {unit} {guard['kept']}." * bool(guard["kept"])
        yield f"Training had gone wrong by {when}: {'; '.join(guard['symptoms'].values())}.{kept}"
    if isinstance(result, DPOResult) and result.symptoms:
        yield f"The final model's replies are unhealthy: {'; '.join(result.symptoms)}."
    if isinstance(result, PPOResult):
        yield from result.cautions
    if not result.prompts:
        yield "No held-out prompt was answered. Add prompts or set eval_data."
