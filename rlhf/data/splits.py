"""Train, validation and test splits by a hash of the prompt, so that a prompt is in the same split in every stage."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from rlhf.config import Split
from rlhf.data.records import Prompt
from rlhf.data.tally import Tally


@dataclass(frozen=True)
class Splits[T]:
    train: Sequence[T]
    validation: Sequence[T]
    test: Sequence[T]

    @property
    def held_out(self) -> Sequence[T]:
        """The split that a stage reports its metrics on."""
        return self.test or self.validation


class PrefixKeys(tuple[int, ...]):
    """The result of `prefix_keys`: a hash for each prefix of a conversation's user turns."""

    __slots__ = ()


# A prefix is common if MIN_COUNT or more conversations have it, and either they are the majority, or they are at
# least COMMON_COUNT and COMMON_FRACTION of all conversations.
COMMON_COUNT, COMMON_FRACTION, MIN_COUNT = 10, 0.02, 3


@dataclass(frozen=True)
class SeenPrompts:
    """Hashes of the prompts that a model was trained on."""

    prefixes: frozenset[int] = frozenset()  # all the `prefix_keys` of every prompt
    openings: frozenset[int] = frozenset()  # first-turn hashes, from stages that recorded only those

    def __or__(self, other: "SeenPrompts") -> "SeenPrompts":
        return SeenPrompts(self.prefixes | other.prefixes, self.openings | other.openings)

    def has(self, keys: PrefixKeys, conversation: int) -> bool:
        return conversation in self.prefixes or keys[0] in self.openings


def prefix_keys(prompt: Prompt) -> PrefixKeys:
    """64-bit hashes of the first user turn, the first two, and so on, ignoring case, spacing and Unicode form."""
    turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
    hasher, keys = hashlib.blake2b(digest_size=8), []
    for turn in turns or [""]:
        hasher.update(" ".join(unicodedata.normalize("NFKC", turn).casefold().split()).encode())
        keys.append(int.from_bytes(hasher.digest()))
        hasher.update(b"\n")
    return PrefixKeys(keys)


def conversation_keys(prompts: Iterable[Prompt]) -> list[int]:
    return conversation_keys_from(list(map(prefix_keys, prompts)))


def conversation_keys_from(rows: Sequence[PrefixKeys]) -> list[int]:
    """For each row, a key that is the same for all rows from one conversation.

    It is the hash of the first user turn. A common prefix such as "Hi" identifies nothing, so the next turn is added.
    """
    following: dict[int, set[int]] = defaultdict(set)  # each prefix's conversations, identified by their last keys
    ends = {keys[-1] for keys in rows} - {key for keys in rows for key in keys[:-1]}
    for keys in (keys for keys in rows if keys[-1] in ends):
        for key in keys[:-1]:
            following[key].add(keys[-1])
    enough = max(min(max(COMMON_COUNT, COMMON_FRACTION * len(ends)), len(ends) // 2 + 1), MIN_COUNT)
    common = {key for key, conversations in following.items() if len(conversations) >= enough}
    return [next((key for key in keys if key not in common), keys[-1]) for keys in rows]


def split_rows[T](
    rows: Iterable[T], key: Callable[[T], int], split: Split, judged: Collection[int], tally: Tally
) -> Splits[T]:
    """Assign each row to a split by its key. `judged` has the keys of every stage's `eval_data`, which are dropped.

    The held-out splits are sorted by key, so that their first rows are a random sample whatever the file's order.
    """
    train, validation, test = [], [], []
    for row in rows:
        value = key(row)
        if value in judged:
            tally.drop("its prompt is in eval_data")
        elif value < split.test * 2**64:
            test.append(row)
        elif value < (split.test + split.validation) * 2**64:
            validation.append(row)
        else:
            train.append(row)
    return Splits(train, sorted(validation, key=key), sorted(test, key=key))
