"""Comparisons as a preference loss takes them: all the votes on one set of replies, merged."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rlhf.data.encoding import TokenSequence
from rlhf.data.messages import prompt_key
from rlhf.data.records import Comparison, Prompt, Reply
from rlhf.data.tally import Tally
from rlhf.objectives.preference import Win, merged, wins_of

# Gives a sequence for each reply, or none if they cannot fit; and whether any text was truncated.
type EncodeReplies = Callable[[Prompt, list[Reply]], tuple[list[TokenSequence], bool]]


@dataclass(frozen=True, slots=True)
class PreferenceGroup:
    prompt: Prompt
    replies: list[Reply]
    sequences: list[TokenSequence]  # one for each reply
    wins: list[Win]


def preference_groups(
    votes: Iterable[Comparison], encode: EncodeReplies | None, tally: Tally
) -> Iterator[PreferenceGroup]:
    """Without `encode`, the groups have no sequences."""
    by_replies: dict[object, list[Comparison]] = defaultdict(list)
    for vote in votes:
        if vote.weight > 0:
            by_replies[prompt_key(vote.prompt), frozenset(reply.key for reply in vote.replies)].append(vote)
        else:
            tally.drop("weight 0")
    for group in by_replies.values():
        prompt, replies = group[0].prompt, list({reply.key: reply for reply in group[0].replies}.values())
        sequences, shortened = encode(prompt, replies) if encode else ([], False)
        if encode and not sequences:
            tally.drop("the prompt alone fills max_length", count=len(group))
            continue
        # Replies that the model cannot tell apart, once truncated or lower-cased, count as one.
        as_read = [sequence.ids.tobytes() for sequence in sequences] or [reply.key for reply in replies]
        index = {reply.key: as_read.index(tokens) for reply, tokens in zip(replies, as_read, strict=True)}
        if len(set(as_read)) < 2:
            tally.drop("the replies do not differ within max_length", count=len(group))
            continue
        tally.shortened += shortened * len(group)
        wins = (wins_of([index[r.key] for r in vote.replies], vote.ranks, vote.weight, vote.margin) for vote in group)
        yield PreferenceGroup(prompt, replies, sequences, merged(win for each in wins for win in each))


def batch_wins(groups: Sequence[PreferenceGroup]) -> list[Win]:
    """The wins of several groups, as indices into their concatenated sequences."""
    wins, start = [], 0
    for group in groups:
        wins += [win._replace(winner=win.winner + start, loser=win.loser + start) for win in group.wins]
        start += len(group.sequences)
    return wins


def normaliser_for(train: Sequence[PreferenceGroup]) -> Callable[[list[PreferenceGroup]], float]:
    """What a batch's summed loss is divided by. With the batch's own weight, light votes would count in full."""
    mean_weight = sum(win.weight for group in train for win in group.wins) / len(train)
    return lambda batch: mean_weight * len(batch)
