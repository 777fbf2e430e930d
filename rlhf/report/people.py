"""People's votes on the final model, as a judgement."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple

import numpy as np

from rlhf.data.splits import PrefixKeys, conversation_keys_from
from rlhf.evaluation.win_rates import WinRate, win_rate
from rlhf.report.judgement import HeadToHead, Judgement
from rlhf.report.names import Model
from rlhf.report.votes import AnnotatedVote, VotesFile
from rlhf.report.words import counted, listing
from rlhf.runs.results.policy import Matchup

type Models = Mapping[str, Model]


def people_judgement(files: Sequence[VotesFile], models: Models) -> Judgement | None:
    """The files are pooled, since each may be one labeller's."""
    people = [each for file in files for each in file.votes if not each.by_model]
    if not (by_opponent := _by_opponent(people, models)):
        return None
    used = [each for votes in by_opponent.values() for each in votes]
    sources = [file.name for file in files if _by_opponent([v for v in file.votes if not v.by_model], models)]
    matches = [_head_to_head(opponent, votes) for opponent, votes in by_opponent.items()]
    return Judgement("people", matches, list(_who(used, sources)))


def remarks_on(files: Sequence[VotesFile], models: Models) -> Iterator[str]:
    """Why votes that were given are not in the verdict."""
    for file in files:
        relevant = [each for votes in _by_opponent(file.votes, models).values() for each in votes]
        if not relevant:
            opponents = [model.names[0] for role, model in models.items() if role != "policy" and model.names]
            wanted = f"between {models['policy'].names[0]} and {' or '.join(opponents) or 'its reference'}"
            found = listing(name for each in file.votes for name in each.vote[:2]) or "no models"
            yield f"{file.name} has no votes {wanted}, so it does not affect the verdict. It names {found}."
        elif labelled := sum(each.by_model for each in relevant):
            count = counted(labelled, "model-labelled comparison")
            yield f"The verdict leaves out {count} in {file.name}; see the leaderboard."


def _by_opponent(votes: Sequence[AnnotatedVote], models: Models) -> dict[str, list[AnnotatedVote]]:
    """The votes on the policy, turned so that it is the first model in each."""
    is_policy = models["policy"].is_called
    turned = [each if is_policy(each.vote.first) else _turned(each) for each in votes]
    groups = {
        role: [each for each in turned if is_policy(each.vote.first) and model.is_called(each.vote.second)]
        for role, model in models.items()
        if role != "policy"
    }
    return {role: group for role, group in groups.items() if group}


def _turned(each: AnnotatedVote) -> AnnotatedVote:
    vote, annotator, replies = each
    vote = vote._replace(first=vote.second, second=vote.first, score=1 - vote.score)
    return AnnotatedVote(vote, annotator, replies and (replies[1], replies[0]))


def _head_to_head(opponent: str, votes: Sequence[AnnotatedVote]) -> HeadToHead:
    rates, with_replies = _win_rate(votes), [each for each in votes if each.replies]
    controlled = astuple(_win_rate(with_replies))[4:] if with_replies else (None, None, None)
    count = counted(len(votes), "vote")
    if all(each.vote.prompt for each in votes):
        count += f" on {counted(len({each.vote.prompt for each in votes}), 'prompt')}"
    matchup = Matchup(opponent, "people", rates.win_rate, rates.low, rates.high, *controlled)
    return HeadToHead(matchup, count, bool(with_replies))


def _win_rate(votes: Sequence[AnnotatedVote]) -> WinRate:
    """A vote that names no prompt is a cluster of its own."""
    prompts = [v.vote.prompt if isinstance(v.vote.prompt, PrefixKeys) else PrefixKeys([n]) for n, v in enumerate(votes)]
    ours, theirs = zip(*(each.replies or ("", "") for each in votes), strict=True)
    return win_rate(np.array([each.vote.score for each in votes]), ours, theirs, conversation_keys_from(prompts))


def _who(votes: Sequence[AnnotatedVote], sources: Sequence[str]) -> Iterator[str]:
    voters = {each.annotator for each in votes if each.annotator}
    anonymous = sum(not each.annotator for each in votes)
    by = f" by {counted(len(voters), 'person', 'people')}" if not anonymous else ""
    yield f"{counted(len(votes), 'vote')}{by}, from {listing(sources)}. People's votes outrank any automatic score."
    if anonymous:
        yield f"No voter is named on {anonymous:,} of them, and those are taken to be people's."
    if len({each.vote.weight for each in votes}) > 1:
        yield "Each counts once here, whatever its weight."
