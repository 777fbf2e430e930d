"""Tokenise prompts and demonstrations. A prompt gets the same token ids in every stage that trains a policy."""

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
from rlhf.data.template import ESCAPE, ChatTemplate

MEASURED_ROWS = 1000
SPECIAL_TOKEN_NOTE = "with the name of a special token, which is read as text"


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """Token ids with a loss mask.

    `output_positions` is the loss mask, as indices: the positions whose outputs are used. For a policy, position p
    predicts `ids[p + 1]`. For a reward model, it is the one position at which the score is read.
    """

    ids: np.ndarray
    output_positions: np.ndarray
    segments: np.ndarray | None = None  # `token_type_ids`, for BERT-style models

    @classmethod
    def of_completion(cls, prompt: list[int], reply: list[int]) -> "TokenSequence":
        """A sequence whose loss mask covers the reply's tokens."""
        ids = np.array(prompt + reply, dtype=np.int32)
        return cls(ids, np.arange(len(prompt) - 1, len(ids) - 1, dtype=np.int32))

    @property
    def inputs(self) -> np.ndarray:
        """The input to a causal model. Tokens after the last output position cannot affect it, so they are left off."""
        return self.ids[: self.output_positions[-1] + 1]

    @property
    def targets(self) -> np.ndarray:
        return self.ids[self.output_positions + 1]


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]
    columns: dict[str, Any]  # the columns of its row that reward functions need


def drop_oldest_turns(prompt: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """Drop the fewest old turns that make the prompt fit. The system prompt and the last user turn always stay."""
    system = prompt[:1] if prompt[0]["role"] == "system" else []
    starts = [i for i, message in enumerate(prompt) if message["role"] == "user"]
    if not starts:
        return prompt

    def kept(start: int) -> list[Message]:
        first, *rest = system + prompt[start:]
        return [{**first, "tools": prompt[0]["tools"]} if "tools" in prompt[0] else first, *rest]

    return kept(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(kept(start)))])


class Encoder:
    """A tokenizer and its chat template. `max_length` limits the tokens of a prompt and its reply together."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.template = ChatTemplate(tokenizer)

    @cached_property
    def parser(self) -> ReplyParser:
        return ReplyParser(self.template)

    def tokens(self, rendered: str) -> list[int]:
        """Tokenise a rendered template. Splitting at each `ESCAPE` keeps escaped control tokens as ordinary text."""
        first, *rest = rendered.split(ESCAPE)
        return self._encoded(first) + [token for piece in rest for token in self._continuation_tokens(piece)]

    def text_tokens(self, text: str) -> list[int]:
        """Tokenise raw text, treating the names of special tokens as ordinary text."""
        return self._encoded(text, split_special_tokens=True)

    def _encoded(self, text: str, **options: Any) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    def _continuation_tokens(self, rendered: str) -> list[int]:
        """Tokenise text that follows other text, without the leading space that SentencePiece would add."""
        for before in ("\n", "."):
            start, whole = self._encoded(before), self.tokens(before + rendered)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self.tokens(rendered)

    @cached_property
    def start_ids(self) -> list[int]:
        """The BOS token, if the tokenizer adds one to raw text. A chat template writes its own."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    @cached_property
    def end_ids(self) -> list[int]:
        """The stop tokens: the one that ends a reply, then the one that ends a tool call, if it is different."""
        tokens = [self.template.end_token, self.template.call_end_token]
        return self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys(tokens)))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            # An empty prompt still needs a token to predict from. In pretraining, EOS came before each document.
            return self.start_ids + self.text_tokens(prompt) or [self.tokenizer.eos_token_id]
        return self.tokens(self.template.render_prompt(self.parse_tags(prompt)))

    def fit_prompt(self, prompt: Prompt, reply_tokens: int) -> tuple[list[int] | None, bool]:
        """The prompt's ids (None if `reply_tokens` more cannot fit after them), and whether it was truncated."""
        room = self.max_length - reply_tokens
        ids = self.prompt_ids(prompt)
        if len(ids) <= room:
            return ids, False
        if isinstance(prompt, str):
            kept = room - len(self.start_ids)
            return (self.start_ids + ids[-kept:] if kept > 0 else None), True
        ids = self.prompt_ids(drop_oldest_turns(prompt, lambda turns: len(self.prompt_ids(turns)) <= room))
        return (ids if len(ids) <= room else None), True

    def demonstration(self, row: Demonstration) -> tuple[list[TokenSequence], bool]:
        """Sequences with loss on the assistant's tokens (empty if none fit), and whether any text was truncated."""
        if not row.prompt:
            return self._document(row.reply, row.cut_off), False
        prompt, reply = row.prompt, row.whole_reply
        last = self.turn(prompt, reply)
        truncated = len(last.ids) > self.max_length
        if truncated and not isinstance(prompt, str):
            prompt = drop_oldest_turns(prompt, lambda turns: len(self.turn(turns, reply).ids) <= self.max_length)
            last = self.turn(prompt, reply)
        turns = [] if isinstance(prompt, str) else self._earlier_turns(prompt)
        sequences = []
        for sequence in _merged([*turns, last]):
            # A truncated reply gets no EOS token, which would teach the model to stop in mid-sentence.
            positions = sequence.output_positions[sequence.output_positions < self.max_length - 1]
            if len(positions):
                sequences.append(TokenSequence(sequence.ids[: self.max_length], positions))
        return sequences, truncated

    def alternatives(self, prompt: Prompt, replies: Sequence[Reply]) -> tuple[list[TokenSequence], bool]:
        """A sequence for each reply to one prompt (empty if there is no room), and whether any text was truncated."""
        sequences = [self.turn(prompt, reply) for reply in replies]
        if all(len(sequence.ids) <= self.max_length for sequence in sequences):
            return sequences, False
        reply_tokens = min(max(len(sequence.output_positions) for sequence in sequences), self.max_length * 3 // 4)
        ids, _ = self.fit_prompt(prompt, reply_tokens)
        if ids is None and not isinstance(prompt, str):
            ids, _ = self.fit_prompt(drop_oldest_turns(prompt, lambda turns: False), 1)
        if ids is None:
            return [], True
        # A reply with reasoning may omit the end of the generation prompt, such as an empty <think> block.
        prompt_length = len(self.prompt_ids(prompt))
        omitted = [max(prompt_length - int(sequence.output_positions[0]) - 1, 0) for sequence in sequences]
        prompts = [ids[: len(ids) - count] for count in omitted]
        completions = [sequence.targets[: self.max_length - len(ids)].tolist() for sequence in sequences]
        return list(map(TokenSequence.of_completion, prompts, completions)), True

    def reply_limit(self, rows: Iterable[Any]) -> int:
        """A default `max_new_tokens`: 1.5 times the 95th percentile of the reply lengths in the first rows."""
        replies = ((row.prompt, r) for row in islice(rows, MEASURED_ROWS) if row.prompt for r in replies_of(row))
        lengths = [len(self.turn(prompt, reply).output_positions) for prompt, reply in replies] or [0]
        return max(MIN_NEW_TOKENS, min(int(1.5 * np.percentile(lengths, 95)), self.max_length * 3 // 4))

    def _earlier_turns(self, prompt: list[Message]) -> list[TokenSequence]:
        return [self.turn(prompt[:i], Reply.of(prompt[i])) for i in _trained_turns(prompt)]

    def turn(self, prompt: Prompt, reply: Reply) -> TokenSequence:
        """The prompt as tokenised for generation, then the completion, which ends in EOS unless it was cut off."""
        if isinstance(prompt, str):
            ids, whole = self.prompt_ids(prompt), self.start_ids + self.text_tokens(prompt + reply.text)
            rest = whole[len(ids) :] if whole[: len(ids)] == ids else self.text_tokens(reply.text)
            return TokenSequence.of_completion(
                ids, rest if reply.cut_off and rest else [*rest, self.tokenizer.eos_token_id]
            )
        prompt_text, completion, _ = self.template.turn(self.parse_tags(prompt), self.parser.parse_tags(reply))
        ids, whole = self.tokens(prompt_text), self.tokens(prompt_text + completion)
        # The tokenizer may merge tokens across the boundary, but generation always starts a new token there.
        rest = whole[len(ids) :] if whole[: len(ids)] == ids else self._continuation_tokens(completion)
        return TokenSequence.of_completion(ids, rest)

    def parse_tags(self, prompt: list[Message]) -> list[Message]:
        """Apply `ReplyParser.parse_tags` to each assistant turn."""
        parse = self.parser.parse_tags
        return [{**turn, **parse(Reply.of(turn)).message} if turn["role"] == "assistant" else turn for turn in prompt]

    def remarks(self, prompt: Prompt, replies: Sequence[Reply] = ()) -> Iterator[str]:
        """Notes for the tally, on each way in which the model will not see this row as it was written."""
        if isinstance(prompt, str):
            if self.parser.control_names.search(prompt + "".join(reply.text for reply in replies)):
                yield SPECIAL_TOKEN_NOTE
            return
        turns = [(prompt[:i], Reply.of(prompt[i])) for i in _trained_turns(prompt)] * (len(replies) == 1)
        turns = [(before, self.parser.parse_tags(reply)) for before, reply in [*turns, *((prompt, r) for r in replies)]]
        if any(reply.reasoning and self.template.turn(before, reply).lost_reasoning for before, reply in turns):
            yield "with reasoning that the chat template has no place for"
        if "tools" in prompt[0] and not self.template.renders_tools(prompt):
            yield "with tools that the chat template has no place for"
        texts = [turn["content"] for turn in prompt if turn["role"] != "assistant"] + [r.text for _, r in turns]
        if any(map(self.parser.control_names.search, texts)):
            yield SPECIAL_TOKEN_NOTE

    def _document(self, text: str, cut_off: bool) -> list[TokenSequence]:
        """Plain text in windows that overlap by one token, so that every token is predicted once."""
        ids = self.prompt_ids("") + self.text_tokens(text) + [self.tokenizer.eos_token_id] * (not cut_off)
        starts = range(0, len(ids) - 1, self.max_length - 1)
        return [TokenSequence.of_completion(ids[i : i + 1], ids[i + 1 : i + self.max_length]) for i in starts]


def _trained_turns(prompt: list[Message]) -> list[int]:
    """The indices of the assistant turns that get loss: those after a user or tool turn, unless their weight is 0."""
    answers = (i for i in range(1, len(prompt)) if prompt[i - 1]["role"] in ("user", "tool"))
    return [i for i in answers if prompt[i]["role"] == "assistant" and prompt[i].get("weight", 1)]


def _merged(turns: list[TokenSequence]) -> list[TokenSequence]:
    """Merge each turn's sequence into the next if it is a prefix of it. It is not if the template rewrites history."""
    sequences = turns[:1]
    for turn in turns[1:]:
        before = sequences[-1]
        if np.array_equal(turn.ids[: len(before.ids)], before.ids):
            sequences[-1] = TokenSequence(turn.ids, np.concatenate([before.output_positions, turn.output_positions]))
        else:
            sequences.append(turn)
    return sequences
