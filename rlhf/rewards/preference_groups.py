"""Comparisons as a preference loss takes them: all the votes on one set of replies, merged."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rlhf.data.encoding import TokenSequence
from rlhf.data.messages import prompt_key
from rlhf.data.records import Comparison, Prompt, Reply
from rlhf.data.tally import Tally
from rlhf.objectives.preference import Win, merged, wins_of


@dataclass(frozen=True, slots=True)
class PreferenceGroup:
    prompt: Prompt
    replies: list[str]
    sequences: list[TokenSequence]  # one for each reply
    wins: list[Win]


def preference_groups(
    comparisons: Iterable[Comparison],
    encode: Callable[[Prompt, list[Reply]], tuple[list[TokenSequence], bool]],
    tally: Tally,
) -> Iterator[PreferenceGroup]:
    """`encode` gives a passage for each reply, or none if they cannot fit, and whether any text was lost."""
    groups: dict[object, list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        if comparison.weight > 0:
            groups[prompt_key(comparison.prompt), frozenset(r.key for r in comparison.replies)].append(comparison)
        else:
            tally.drop("weight 0")
    for votes in groups.values():
        replies = list({reply.key: reply for reply in votes[0].replies}.values())
        sequences, shortened = encode(votes[0].prompt, replies)
        if not sequences:
            tally.drop("the prompt alone fills max_length", count=len(votes))
            continue
        # Replies that the model cannot tell apart, once cut or lower-cased, count as one.
        first: dict[bytes, int] = {}
        place = {
            reply.key: first.setdefault(p.ids.tobytes(), at)
            for at, (reply, p) in enumerate(zip(replies, sequences, strict=True))
        }
        if len(first) < 2:
            tally.drop("the replies do not differ within max_length", count=len(votes))
            continue
        tally.shortened += shortened * len(votes)
        wins = (wins_of([place[r.key] for r in vote.replies], vote.ranks, vote.weight, vote.margin) for vote in votes)
        yield PreferenceGroup(
            votes[0].prompt, [reply.shown for reply in replies], sequences, merged(w for each in wins for w in each)
        )


def joined_wins(groups: Sequence[PreferenceGroup]) -> list[Win]:
    """The wins of several contests, numbered along their passages laid end to end."""
    wins, start = [], 0
    for group in groups:
        wins += [win._replace(winner=win.winner + start, loser=win.loser + start) for win in group.wins]
        start += len(group.sequences)
    return wins
