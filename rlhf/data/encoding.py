"""Prompts and demonstrations as token ids. A prompt has the same ids in every stage that trains a policy."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rlhf.config import MIN_NEW_TOKENS
from rlhf.data.parsing import ReplyParser
from rlhf.data.records import Demonstration, Message, Prompt, Reply, replies_of
from rlhf.data.template import BREAK, ChatTemplate

MEASURED_ROWS = 1000
SPELLED = "with the name of a special token, which is read as text"


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """Tokens, and the positions at which a model's output is read. Position p predicts `ids[p + 1]`."""

    ids: np.ndarray
    output_positions: np.ndarray
    segments: np.ndarray | None = None  # an encoder's token types

    @classmethod
    def of_completion(cls, prompt: list[int], reply: list[int]) -> "TokenSequence":
        """Read where each of the reply's tokens is predicted."""
        ids = np.array(prompt + reply, dtype=np.int32)
        return cls(ids, np.arange(len(prompt) - 1, len(ids) - 1, dtype=np.int32))

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that a decoder must see: what follows the last position read cannot change it."""
        return self.ids[: self.output_positions[-1] + 1]

    @property
    def targets(self) -> np.ndarray:
        return self.ids[self.output_positions + 1]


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

    def kept(start: int) -> list[Message]:
        first, *rest = system + prompt[start:]
        return [{**first, "tools": prompt[0]["tools"]} if "tools" in prompt[0] else first, *rest]

    return kept(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(kept(start)))])


class Encoder:
    """A tokenizer with its chat template, and the limit on a prompt and reply together."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.template = ChatTemplate(tokenizer)

    @cached_property
    def parser(self) -> ReplyParser:
        return ReplyParser(self.template)

    def tokens(self, rendered: str) -> list[int]:
        """Of a template's text. It is encoded in pieces, so that what only spells a control token cannot become one."""
        first, *rest = rendered.split(BREAK)
        return self._encoded(first) + [token for piece in rest for token in self._continuing(piece)]

    def text_tokens(self, text: str) -> list[int]:
        """Of raw text, in which nothing is a special token."""
        return self._encoded(text, split_special_tokens=True)

    def _encoded(self, text: str, **options: Any) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    def _continuing(self, rendered: str) -> list[int]:
        """Of text that follows other text. SentencePiece would put a space before it if it stood alone."""
        for before in ("\n", "."):
            start, whole = self._encoded(before), self.tokens(before + rendered)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self.tokens(rendered)

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before plain text. A chat template writes its own."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    @cached_property
    def end_ids(self) -> list[int]:
        """The token with which the template ends a reply, and then any other that ends one with tool calls."""
        return self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys([self.template.end, self.template.call_end])))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            # Something must predict a document's first token: the separator that came before it in pretraining.
            return self.start_ids + self.text_tokens(prompt) or [self.tokenizer.eos_token_id]
        return self.tokens(self.template.render(self.lifted(prompt), open_turn=True))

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

    def demonstration(self, row: Demonstration) -> tuple[list[TokenSequence], bool]:
        """Passages that read the assistant's tokens, none if no such token fits; and whether any text was lost."""
        if not row.prompt:
            return self._document(row.reply, row.cut_off), False
        prompt, reply = row.prompt, row.whole_reply
        last = self.turn(prompt, reply)
        shortened = len(last.ids) > self.max_length
        if shortened and not isinstance(prompt, str):
            prompt = newest_turns(prompt, lambda turns: len(self.turn(turns, reply).ids) <= self.max_length)
            last = self.turn(prompt, reply)
        turns = [] if isinstance(prompt, str) else self._earlier_turns(prompt)
        sequences = []
        for sequence in _merged([*turns, last]):
            # A cut reply gets no end token: that would teach the model to stop in mid-sentence.
            read = sequence.output_positions[sequence.output_positions < self.max_length - 1]
            if len(read):
                sequences.append(TokenSequence(sequence.ids[: self.max_length], read))
        return sequences, shortened

    def alternatives(self, prompt: Prompt, replies: Sequence[Reply]) -> tuple[list[TokenSequence], bool]:
        """A passage for each reply after one prompt, or none if that leaves no room; and whether any text was lost."""
        sequences = [self.turn(prompt, reply) for reply in replies]
        if all(len(sequence.ids) <= self.max_length for sequence in sequences):
            return sequences, False
        wanted = min(max(len(sequence.output_positions) for sequence in sequences), self.max_length * 3 // 4)
        ids, _ = self.fit_prompt(prompt, wanted)
        if ids is None and not isinstance(prompt, str):
            ids, _ = self.fit_prompt(newest_turns(prompt, lambda turns: False), 1)
        if ids is None:
            return [], True
        opening = self.prompt_ids(prompt)  # of which a reply that reasons may keep only a part
        starts = [ids[: len(ids) - max(len(opening) - int(each.output_positions[0]) - 1, 0)] for each in sequences]
        cut = (each.targets[: self.max_length - len(ids)].tolist() for each in sequences)
        return list(map(TokenSequence.of_completion, starts, cut)), True

    def reply_limit(self, rows: Iterable[Any]) -> int:
        """A `max_new_tokens` within which replies like those of the first demonstrations or comparisons can end."""
        replies = ((row.prompt, each) for row in islice(rows, MEASURED_ROWS) if row.prompt for each in replies_of(row))
        lengths = [len(self.turn(prompt, reply).output_positions) for prompt, reply in replies] or [0]
        return max(MIN_NEW_TOKENS, min(int(1.5 * np.percentile(lengths, 95)), self.max_length * 3 // 4))

    def _earlier_turns(self, prompt: list[Message]) -> list[TokenSequence]:
        return [self.turn(prompt[:at], Reply.of(prompt[at])) for at in _imitated(prompt)]

    def turn(self, prompt: Prompt, reply: Reply) -> TokenSequence:
        """The prompt's ids as a rollout has them, then the reply through its end token, unless it was cut off."""
        if isinstance(prompt, str):
            ids, whole = self.prompt_ids(prompt), self.start_ids + self.text_tokens(prompt + reply.text)
            rest = whole[len(ids) :] if whole[: len(ids)] == ids else self.text_tokens(reply.text)
            return TokenSequence.of_completion(
                ids, rest if reply.cut_off and rest else [*rest, self.tokenizer.eos_token_id]
            )
        opening, target, _ = self.template.turn(self.lifted(prompt), self.parser.lifted(reply))
        ids, whole = self.tokens(opening), self.tokens(opening + target)
        # Tokens can merge across the join, where the sampler has no choice but to begin a new one.
        return TokenSequence.of_completion(
            ids, whole[len(ids) :] if whole[: len(ids)] == ids else self._continuing(target)
        )

    def lifted(self, prompt: list[Message]) -> list[Message]:
        lift = self.parser.lifted
        return [{**each, **lift(Reply.of(each)).message} if each["role"] == "assistant" else each for each in prompt]

    def remarks(self, prompt: Prompt, replies: Sequence[Reply] = ()) -> Iterator[str]:
        """What a tally should say of a row: where the model will not read it as it was written."""
        if isinstance(prompt, str):
            if self.parser.spelled.search(prompt + "".join(reply.text for reply in replies)):
                yield SPELLED
            return
        turns = [(prompt[:at], Reply.of(prompt[at])) for at in _imitated(prompt)] * (len(replies) == 1)
        turns = [(before, self.parser.lifted(reply)) for before, reply in [*turns, *((prompt, r) for r in replies)]]
        if any(reply.reasoning and self.template.turn(before, reply).lost_reasoning for before, reply in turns):
            yield "with reasoning that the chat template has no place for"
        if "tools" in prompt[0] and not self.template.shows_tools(prompt):
            yield "with tools that the chat template has no place for"
        texts = [each["content"] for each in prompt if each["role"] != "assistant"] + [r.text for _, r in turns]
        if any(map(self.parser.spelled.search, texts)):
            yield SPELLED

    def _document(self, text: str, cut_off: bool) -> list[TokenSequence]:
        """Plain text in windows that overlap by one token, so that every token is predicted once."""
        ids = self.prompt_ids("") + self.text_tokens(text) + [self.tokenizer.eos_token_id] * (not cut_off)
        starts = range(0, len(ids) - 1, self.max_length - 1)
        return [TokenSequence.of_completion(ids[at : at + 1], ids[at + 1 : at + self.max_length]) for at in starts]


def _imitated(prompt: list[Message]) -> list[int]:
    """The places of the assistant's turns that answer something and have a weight."""
    answers = (at for at in range(1, len(prompt)) if prompt[at - 1]["role"] in ("user", "tool"))
    return [at for at in answers if prompt[at]["role"] == "assistant" and prompt[at].get("weight", 1)]


def _merged(turns: list[TokenSequence]) -> list[TokenSequence]:
    """Join each turn to the next where that continues it. Templates that rewrite past turns keep them apart."""
    sequences = turns[:1]
    for turn in turns[1:]:
        before = sequences[-1]
        if np.array_equal(turn.ids[: len(before.ids)], before.ids):
            sequences[-1] = TokenSequence(turn.ids, np.concatenate([before.output_positions, turn.output_positions]))
        else:
            sequences.append(turn)
    return sequences
