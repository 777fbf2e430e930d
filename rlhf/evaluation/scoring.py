"""`rlhf score`: a scorer on a file, for each reply's score or for its accuracy on the votes."""

from collections.abc import Iterator, Sequence
from itertools import batched, combinations, islice
from typing import Any

import numpy as np

from rlhf.console import progress
from rlhf.data.formats.base import ranks_from
from rlhf.data.read import Data, read_comparisons
from rlhf.data.records import Candidates, Comparison, Prompt
from rlhf.data.splits import conversation_keys_from, prefix_keys
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.evaluation.accuracy import Pairs, accuracy, longer_wins
from rlhf.models.lineage import seen_by
from rlhf.rewards.pairwise import PairwiseScorer
from rlhf.rewards.preference_groups import PreferenceGroup, preference_groups
from rlhf.rewards.scorer import Response, Scorer

BATCH_SIZE = 64  # prompts between steps of the progress bar


def reads_chat(scorer: Scorer) -> bool:
    return all(model.metadata.get("chat", True) for model in scorer.models)


def scored[Row: Candidates | Comparison | PreferenceGroup](
    scorer: Scorer, rows: Sequence[Row], tally: Tally
) -> list[tuple[Row, list[float]]]:
    """Each row with its replies' scores. From a pairwise judge, a score is a reply's win rate against the others."""
    groups = [[Response(row.prompt, reply) for reply in row.replies] for row in rows]
    scores = _win_rates(scorer, groups) if isinstance(scorer, PairwiseScorer) else _scores(scorer, groups)
    kept = [(row, each) for row, each in zip(rows, scores, strict=True) if not np.isnan(each).any()]
    if len(kept) < len(rows):
        tally.drop("the judge gave no verdict", count=len(rows) - len(kept))
    return kept


def _scores(scorer: Scorer, groups: list[list[Response]]) -> Iterator[list[float]]:
    batches = list(batched(groups, BATCH_SIZE))
    with progress("scoring", len(batches)) as advance:
        for batch in batches:
            scores = iter((scorer.weight * scorer([response for group in batch for response in group])).tolist())
            yield from (list(islice(scores, len(group))) for group in batch)
            advance("")


def _win_rates(judge: PairwiseScorer, groups: list[list[Response]]) -> Iterator[list[float]]:
    if all(len(group) < 2 for group in groups):
        raise UserError(f"{judge.name} compares two replies, and each of these prompts has one.")
    judge.try_out(groups[0][0].prompt, {})
    verdicts = iter(judge.compare([pair for group in groups for pair in combinations(group, 2)]))
    for group in groups:
        wins = np.zeros(len(group))
        for first, second in combinations(range(len(group)), 2):
            share = np.float64(next(verdicts).share)  # None becomes NaN
            wins[[first, second]] += share, 1 - share
        yield (wins / (len(group) - 1)).tolist() if len(group) > 1 else [np.nan]


def ranked(row: Candidates | Comparison, scores: Sequence[float], tie: float, judge: str) -> Comparison:
    """The scorer's own vote. A reply ties with the best one of its rank if it is within `tie` of it."""
    leader: dict[float, float] = {}
    best = max(scores)
    for score in sorted(scores, reverse=True):
        best = leader[score] = best if best - score <= tie else score
    ranks = ranks_from([-leader[score] for score in scores])
    return Comparison(row.prompt, row.replies, ranks, f"model:{judge}", meta={"scores": list(scores)})


def accuracy_on(scorer: Scorer, data: Data, tally: Tally) -> dict[str, Any]:
    """The reward stage's metrics on a whole file. If it was trained on some prompts, `held_out` is for the rest."""
    encode = scorer.models[0].sequences_of if scorer.models else None
    votes = read_comparisons(data, tally, chat=reads_chat(scorer))
    groups = scored(scorer, list(preference_groups(votes, encode, tally)), tally)
    keys = unseen_keys([group.prompt for group, _ in groups], scorer.model_names)
    rows = [(key, group, scores) for (key, _), (group, scores) in zip(keys, groups, strict=True)]
    metrics = accuracy(pairs := Pairs.of(rows), longer := longer_wins(pairs))
    if not metrics["pairs"]:
        raise UserError(f"no pair of replies has a winner, so there is no accuracy: {tally}.")
    held_out = [row for row, (_, unseen) in zip(rows, keys, strict=True) if unseen]
    return metrics | ({"held_out": accuracy(Pairs.of(held_out), longer)} if len(held_out) < len(rows) else {})


def unseen_keys(prompts: Sequence[Prompt], models: Sequence[str]) -> list[tuple[int, bool]]:
    """Each prompt's conversation key, and whether none of these models was trained on it."""
    seen, prefixes = seen_by(*models), list(map(prefix_keys, prompts))
    return [(key, not seen.has(own, key)) for own, key in zip(prefixes, conversation_keys_from(prefixes), strict=True)]
