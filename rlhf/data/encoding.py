"""Prompts and demonstrations as token ids. A prompt has the same ids in every stage that trains a policy."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from rlhf.data.messages import answered
from rlhf.data.records import Demonstration, Message, Prompt
from rlhf.errors import UserError


@dataclass(frozen=True, slots=True, eq=False)
class Passage:
    """Tokens, and the positions at which a model's output is read. Position p predicts `ids[p + 1]`."""

    ids: np.ndarray
    read: np.ndarray
    segments: np.ndarray | None = None  # an encoder's token types

    @classmethod
    def of_reply(cls, prompt: list[int], reply: list[int]) -> "Passage":
        """Read where each of the reply's tokens is predicted."""
        ids = np.array(prompt + reply, dtype=np.int32)
        return cls(ids, np.arange(len(prompt) - 1, len(ids) - 1, dtype=np.int32))

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that a decoder must see: what follows the last position read cannot change it."""
        return self.ids[: self.read[-1] + 1]

    @property
    def targets(self) -> np.ndarray:
        return self.ids[self.read + 1]


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]
    columns: dict[str, Any]  # of its row, for rewards


def newest_turns(prompt: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """Drop the fewest old turns that make the prompt fit. The system prompt and the last user turn always stay."""
    system = prompt[:1] if prompt[0]["role"] == "system" else []
    starts = [at for at, message in enumerate(prompt) if message["role"] == "user"]
    if not starts:
        return prompt
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(system + prompt[start:]))
    return system + prompt[starts[first] :]


class Encoder:
    """A tokenizer with its chat template, and the limit on a prompt and reply together."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length

    def render(self, messages: list[Message], *, open_turn: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn)
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise UserError(
                f"the model's chat template refuses a conversation ({roles}) that ends "
                f"{messages[-1]['content'][-60:]!r}: {error}"
            ) from error

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before plain text. A chat template writes its own."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    @cached_property
    def end_id(self) -> int:
        """The token with which the template closes an assistant's turn."""
        text = self.render(answered([{"role": "user", "content": "Hello"}], "Goodbye"))
        added = self.tokenizer.added_tokens_decoder
        closing = [at for at in self.tokens(text.rpartition("Goodbye")[2]) if at in added and added[at].content.strip()]
        return closing[0] if closing else self.tokenizer.eos_token_id

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            # Something must predict a document's first token: the separator that came before it in pretraining.
            return self.start_ids + self.tokens(prompt) or [self.tokenizer.eos_token_id]
        return self.tokens(self.render(prompt, open_turn=True))

    def fit_prompt(self, prompt: Prompt, reply_tokens: int) -> tuple[list[int] | None, bool]:
        """A prompt's ids with room for a reply, or None if it cannot have that; and whether it was shortened."""
        room = self.max_length - reply_tokens
        ids = self.prompt_ids(prompt)
        if len(ids) <= room:
            return ids, False
        if isinstance(prompt, str):
            kept = room - len(self.start_ids)
            return (self.start_ids + ids[-kept:] if kept > 0 else None), True
        ids = self.prompt_ids(newest_turns(prompt, lambda turns: len(self.prompt_ids(turns)) <= room))
        return (ids if len(ids) <= room else None), True

    def demonstration(self, row: Demonstration) -> tuple[list[Passage], bool]:
        """Passages that read the assistant's tokens, none if no such token fits; and whether any text was lost."""
        if not row.prompt:
            return self._document(row.reply, row.cut_off), False
        prompt, last = row.prompt, self.turn(row.prompt, row.reply)
        shortened = len(last.ids) > self.max_length
        if shortened and not isinstance(prompt, str):
            prompt = newest_turns(prompt, lambda turns: len(self.turn(turns, row.reply).ids) <= self.max_length)
            last = self.turn(prompt, row.reply)
        if row.cut_off:
            last = Passage(last.ids[:-1], last.read[:-1])
        turns = [] if isinstance(prompt, str) else self._earlier_turns(prompt)
        passages = []
        for passage in _merged([*turns, last]):
            # A cut reply gets no end token: that would teach the model to stop in mid-sentence.
            read = passage.read[passage.read < self.max_length - 1]
            if len(read):
                passages.append(Passage(passage.ids[: self.max_length], read))
        return passages, shortened

    def alternatives(self, prompt: Prompt, replies: Sequence[str]) -> tuple[list[Passage], bool]:
        """A passage for each reply after one prompt, or none if that leaves no room; and whether any text was lost."""
        passages = [self.turn(prompt, reply) for reply in replies]
        if all(len(passage.ids) <= self.max_length for passage in passages):
            return passages, False
        wanted = min(max(len(passage.read) for passage in passages), self.max_length * 3 // 4)
        ids, _ = self.fit_prompt(prompt, wanted)
        if ids is None and not isinstance(prompt, str):
            ids, _ = self.fit_prompt(newest_turns(prompt, lambda turns: False), 1)
        if ids is None:
            return [], True
        return [Passage.of_reply(ids, each.targets[: self.max_length - len(ids)].tolist()) for each in passages], True

    def _earlier_turns(self, prompt: list[Message]) -> list[Passage]:
        return [
            self.turn(prompt[:at], message["content"])
            for at, message in enumerate(prompt)
            if message["role"] == "assistant" and at and prompt[at - 1]["role"] == "user"
        ]

    def turn(self, prompt: Prompt, reply: str) -> Passage:
        """The prompt's ids as a rollout has them, then the reply up to and including its end token."""
        ids = self.prompt_ids(prompt)
        if isinstance(prompt, str):
            whole, end = self.start_ids + self.tokens(prompt + reply), self.tokenizer.eos_token_id
        else:
            whole, end = self.tokens(self.render(answered(prompt, reply))), self.end_id
        # Tokens can merge across the join, and some templates open a turn otherwise than they write a past one.
        rest = whole[len(ids) :] if whole[: len(ids)] == ids else self.tokens(reply)
        if end in rest and not isinstance(prompt, str):
            rest = rest[: len(rest) - 1 - rest[::-1].index(end)]
        return Passage.of_reply(ids, [*rest, end])

    def _document(self, text: str, cut_off: bool) -> list[Passage]:
        """Plain text in windows that overlap by one token, so that every token is predicted once."""
        ids = self.prompt_ids("") + self.tokens(text) + [self.tokenizer.eos_token_id] * (not cut_off)
        starts = range(0, len(ids) - 1, self.max_length - 1)
        return [Passage.of_reply(ids[at : at + 1], ids[at + 1 : at + self.max_length]) for at in starts]


def _merged(turns: list[Passage]) -> list[Passage]:
    """Join each turn to the next where that continues it. Templates that rewrite past turns keep them apart."""
    passages = turns[:1]
    for turn in turns[1:]:
        before = passages[-1]
        if np.array_equal(turn.ids[: len(before.ids)], before.ids):
            passages[-1] = Passage(turn.ids, np.concatenate([before.read, turn.read]))
        else:
            passages.append(turn)
    return passages
