"""Synthetic negatives: spoiled copies of a preferred reply, which voters never see and a policy is quick to find."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.records import Reply
from rlhf.data.scoring import stored_scoring_sequences
from rlhf.objectives.preference import Win
from rlhf.rewards.preference_groups import PreferenceGroup

MIN_CUT_CHARACTERS, MAX_REPEATED_CHARACTERS = 20, 100


def preferred(group: PreferenceGroup) -> int | None:
    """The index of the reply with the best balance of wins, unless all tie or it is not plain text."""
    balance = np.zeros(len(group.replies))
    for win in group.wins:
        balance[[win.winner, win.loser]] += win.weight, -win.weight
    best = group.replies[int(balance.argmax())]
    return int(balance.argmax()) if balance.max() > 1e-9 and best.text.strip() and not best.tool_calls else None


def negatives(groups: Sequence[PreferenceGroup], index: int, seed: int) -> dict[str, str]:
    """Texts that should lose to that group's preferred reply, by kind. Raw text is always cut off, and has no topic."""
    group, rng = groups[index], np.random.default_rng([seed, index])
    if (best := preferred(group)) is None:
        return {}
    text = group.replies[best].text.rstrip()
    last_sentence = re.split(r"(?<=[.!?\n])\s+", text)[-1][-MAX_REPEATED_CHARACTERS:].strip()
    texts = {"empty": "", "repeated": f"{text} {last_sentence} {last_sentence}"}
    if not isinstance(group.prompt, str):
        if len(text) >= MIN_CUT_CHARACTERS:
            start = text[: int(len(text) * rng.uniform(0.3, 0.8))]
            texts["cut_off"] = re.sub(r"\W+$", "", start.rpartition(" ")[0] or start)  # so in mid-sentence
        other = groups[int(rng.integers(len(groups)))]
        if other.prompt != group.prompt and (theirs := preferred(other)) is not None:
            texts["off_topic"] = other.replies[theirs].text
    return {kind: each for kind, each in texts.items() if all(each != reply.text for reply in group.replies)}


def encode_negatives(group: PreferenceGroup, texts: dict[str, str], encoder: Encoder) -> dict[str, TokenSequence]:
    """None if the prompt must be truncated, since they would then not share the real replies' prompt."""
    replies = [*group.replies, *map(Reply, texts.values())]
    sequences, shortened = stored_scoring_sequences(encoder, group.prompt, replies) if texts else ([], True)
    return {} if shortened else dict(zip(texts, sequences[len(group.replies) :], strict=True))


@dataclass(frozen=True)
class WithNegatives:
    """Training groups whose preferred reply also beats synthetic negatives, each with `weight` times the group's."""

    groups: Sequence[PreferenceGroup]
    encoder: Encoder
    weight: float
    seed: int

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> PreferenceGroup:
        group, texts = self.groups[index], negatives(self.groups, index, self.seed)
        # An empty or cut-off reply shares all its tokens with the real one. The others cost a reply each, so alternate.
        texts.pop("repeated" if index % 4 else "off_topic", None)
        sequences = list(encode_negatives(group, texts, self.encoder).values())
        weight, best = self.weight * sum(win.weight for win in group.wins), preferred(group) or 0
        wins = [Win(best, len(group.sequences) + n, weight) for n in range(len(sequences))]
        return replace(group, sequences=group.sequences + sequences, wins=group.wins + wins)
