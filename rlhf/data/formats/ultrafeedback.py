"""UltraFeedback: completions that a model rated on several aspects, and gave an overall score."""

from collections.abc import Iterator
from statistics import fmean

from rlhf.data.formats.base import Format, Outcome, comparison_from, replies_to
from rlhf.data.messages import as_prompt
from rlhf.data.row import Malformed, Row, Sample, number, shown
from rlhf.data.source import listed

OVERALL = "overall_score"


class UltraFeedback(Format):
    name = "ultrafeedback"
    settings = frozenset({"scores"})

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("instruction") and isinstance(sample.get("completions"), list)

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt, completions = as_prompt(row.need("instruction"), self.source.is_chat), row.each("completions")
        replies = replies_to(prompt, [c.need("response") for c in completions], [c.get("model") for c in completions])
        ratings = [_ratings(completion) for completion in completions]
        overall = [rated[OVERALL] for rated in ratings]
        named = listed(self.source.scores)
        if ratings and (unknown := [name for name in named if not any(name in rated for rated in ratings)]):
            raise Malformed(f"there is no rating {shown(unknown)}; the ratings are {shown(ratings[0])}")
        scores = [_mean(rated, named or [name for name in rated if name != OVERALL]) for rated in ratings]
        # The overall score and the aspect ratings have different scales, so a row never mixes them.
        if not named and overall.count(None) < scores.count(None):
            scores = overall
        yield comparison_from(prompt, replies, scores, highest_wins=True)


def _ratings(completion: Row) -> dict[str, float | None]:
    ratings = {OVERALL: number(completion.get(OVERALL))}
    for aspect, verdict in completion.inner(completion.get("annotations") or {}).fields.items():
        verdict = verdict[0] if isinstance(verdict, list) and verdict else verdict
        ratings[aspect] = number(completion.inner(verdict).get("Rating") if isinstance(verdict, dict) else verdict)
    return ratings


def _mean(ratings: dict[str, float | None], names: list[str]) -> float | None:
    given = [rating for name in names if (rating := ratings.get(name)) is not None]
    return fmean(given) if given else None
