"""The three kinds of training data: how each is read, tokenised and cached."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.config import SharedConfig
from rlhf.data.encoding import EncodedPrompt, Encoder, TokenSequence
from rlhf.data.io.arrow import CachedRow
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data, read_comparisons, read_demonstrations, read_prompt_rows
from rlhf.data.records import Comparison, Demonstration, PromptRow, Reply
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.data.scoring import check_scorable, stored_scoring_sequences
from rlhf.data.splits import PrefixKeys, prefix_keys
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.objectives.preference import Win
from rlhf.rewards.preference_groups import PreferenceGroup, preference_groups


def row_keys(row: Any) -> PrefixKeys:
    """Which decide its split. Plain text has no prompt, and is known by its text."""
    return prefix_keys(row.prompt or row.reply if isinstance(row, Demonstration) else row.prompt)


@dataclass(frozen=True)
class Dataset[Item](ABC):
    encoder: Encoder
    config: SharedConfig
    columns: RewardColumns = NO_COLUMNS  # that are read beside the prompts

    @abstractmethod
    def read(self, data: Data, tally: Tally) -> Iterator[Any]: ...

    @abstractmethod
    def encode(self, rows: Sequence[Any], tally: Tally) -> Iterator[Item]:
        """Rows as the algorithm takes them. Those that are dropped or truncated are counted."""

    @abstractmethod
    def to_cache(self, item: Item, /) -> CachedRow: ...

    @abstractmethod
    def from_cache(self, sequences: list[TokenSequence], rest: Any, /) -> Item: ...


@dataclass(frozen=True, slots=True)
class Example:
    """A demonstration. It has several sequences if the chat template rewrites past turns."""

    sequences: list[TokenSequence]


class Demonstrations(Dataset[Example]):
    def read(self, data: Data, tally: Tally) -> Iterator[Demonstration]:
        return read_demonstrations(data, tally, chat=self.config.chat, check=self.encoder.template.check)

    def encode(self, rows: Sequence[Demonstration], tally: Tally) -> Iterator[Example]:
        for row in rows:
            sequences, shortened = self.encoder.demonstration(row)
            if not sequences:
                tally.drop("the prompt alone fills max_length")
                continue
            tally.shortened += shortened
            tally.noted.update(self.encoder.remarks(row.prompt, [row.whole_reply]))
            # A long document is several examples, so that a step's size does not depend on it.
            yield from [Example(sequences)] if row.prompt else [Example([sequence]) for sequence in sequences]

    def to_cache(self, example: Example) -> CachedRow:
        return example.sequences, None

    def from_cache(self, sequences: list[TokenSequence], rest: None) -> Example:
        return Example(sequences)


@dataclass(frozen=True)
class Comparisons(Dataset[PreferenceGroup]):
    for_reward_model: bool = False  # which reads a reply's last token, where a policy predicts each

    def read(self, data: Data, tally: Tally) -> Iterator[Comparison]:
        check = partial(check_scorable, self.encoder) if self.for_reward_model else self.encoder.template.check
        return read_comparisons(data, tally, chat=self.config.chat, check=check)

    def encode(self, rows: Sequence[Comparison], tally: Tally) -> Iterator[PreferenceGroup]:
        if self.for_reward_model:
            return preference_groups(rows, partial(stored_scoring_sequences, self.encoder), tally)
        for row in rows:
            tally.noted.update(self.encoder.remarks(row.prompt, row.replies))
        return preference_groups(rows, self.encoder.alternatives, tally)

    def to_cache(self, group: PreferenceGroup) -> CachedRow:
        return group.sequences, (group.prompt, [reply.shown for reply in group.replies], group.wins)

    def from_cache(self, sequences: list[TokenSequence], rest: Any) -> PreferenceGroup:
        prompt, replies, wins = rest
        return PreferenceGroup(prompt, list(map(Reply, replies)), sequences, [Win(*win) for win in wins])


@dataclass(frozen=True, kw_only=True)
class Prompts(Dataset[EncodedPrompt]):
    max_new_tokens: int

    def read(self, data: Data, tally: Tally) -> Iterator[PromptRow]:
        check = self.encoder.template.check
        return read_prompt_rows(data, tally, chat=self.config.chat, check=check, wanted=self.columns)

    def encode(self, rows: Sequence[PromptRow], tally: Tally) -> Iterator[EncodedPrompt]:
        if self.max_new_tokens >= self.encoder.max_length:
            raise UserError(f"ppo.max_new_tokens leaves no room for a prompt in {self.encoder.max_length} tokens.")
        seen = set()
        for row in rows:
            ids, shortened = self.encoder.fit_prompt(row.prompt, self.max_new_tokens)
            if ids is None or prompt_key(row.prompt) in seen:
                tally.drop("repeated prompt" if ids else "no room for max_new_tokens within max_length")
            else:
                seen.add(prompt_key(row.prompt))
                tally.shortened += shortened
                tally.noted.update(self.encoder.remarks(row.prompt))
                yield EncodedPrompt(row.prompt, ids, row.columns)

    def to_cache(self, item: EncodedPrompt) -> CachedRow:
        return [TokenSequence.of_completion(item.ids, [])], (item.prompt, item.columns)

    def from_cache(self, sequences: list[TokenSequence], rest: Any) -> EncodedPrompt:
        return EncodedPrompt(rest[0], sequences[0].ids.tolist(), rest[1])
