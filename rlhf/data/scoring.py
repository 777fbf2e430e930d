"""A prompt and its replies as a reward model or classifier reads them: as text, through its own tokenizer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from rlhf.data.encoding import Encoder, TokenSequence, newest_turns
from rlhf.data.messages import answered, shown_turn
from rlhf.data.records import Message, Prompt, Reply
from rlhf.data.row import Malformed, Unusable
from rlhf.errors import UserError

NOTHING = Reply("")


def check_scorable(encoder: Encoder, conversation: list[Message]) -> None:
    """As the template's `check`; but what that has no place for, a reward model reads as plain text."""
    if encoder.tokenizer.chat_template:
        with suppress(Unusable):
            encoder.template.check(conversation)


def data_sequences(encoder: Encoder, prompt: Prompt, replies: Sequence[Reply]) -> tuple[list[TokenSequence], bool]:
    """`scoring_sequences` for replies from a file, whose reasoning or calls may be written as tags in their text."""
    return scoring_sequences(
        encoder, prompt, replies if isinstance(prompt, str) else [*map(encoder.parser.lifted, replies)]
    )


def scoring_sequences(encoder: Encoder, prompt: Prompt, replies: Sequence[Reply]) -> tuple[list[TokenSequence], bool]:
    """A passage for each reply's answer, read at its end; and whether any text was lost.

    The replies keep one prompt between them. It loses its oldest turns first, then the start of its last turn.
    Replies lose their ends only when they would leave the prompt less than a quarter of the room.
    """
    replies = [Reply(reply.text, tool_calls=reply.tool_calls) for reply in replies]
    if not isinstance(prompt, str) and encoder.tokenizer.chat_template:
        try:
            for reply in replies:
                encoder.template.check(answered(prompt, reply))
        except (Malformed, Unusable):  # the policy's template took it, and a score is due
            prompt, replies = _flattened(prompt), [Reply(reply.shown) for reply in replies]
    sequences = [_sequence(encoder, prompt, reply) for reply in replies]
    if all(len(sequence.ids) <= encoder.max_length for sequence in sequences):
        return sequences, False

    def fits(prompt: Prompt, reply: Reply, limit: int = encoder.max_length) -> bool:
        return len(_sequence(encoder, prompt, reply).ids) <= limit

    longest = replies[int(np.argmax([len(sequence.ids) for sequence in sequences]))]
    if not isinstance(prompt, str):
        prompt = newest_turns(prompt, lambda turns: fits(turns, longest))
        if not fits(_ending(prompt, 0), NOTHING, encoder.max_length * 3 // 4):
            # Its system prompt, tools or calls leave too little room.
            asked = max((at for at, turn in enumerate(prompt) if turn["role"] == "user"), default=0)
            prompt = [{"role": "user", "content": "\n\n".join(map(shown_turn, prompt[asked:]))}]
    frame = len(_sequence(encoder, _ending(prompt, 0), NOTHING).ids)
    if frame >= encoder.max_length:
        raise UserError(f"the chat template and system prompt alone take {frame} tokens; raise max_length.")
    floor = frame + (encoder.max_length - frame) // 4
    size = len(prompt if isinstance(prompt, str) else prompt[-1]["content"])
    kept = _most(size, lambda n: fits(_ending(prompt, n), longest) or fits(_ending(prompt, n), NOTHING, floor))
    short = _ending(prompt, kept)

    def opening(reply: Reply) -> Reply:
        text = reply.shown
        return reply if fits(short, reply) else Reply(text[: _most(len(text), lambda n: fits(short, Reply(text[:n])))])

    return [_sequence(encoder, short, opening(reply)) for reply in replies], True


def _most(size: int, fits: Callable[[int], bool]) -> int:
    """The most characters, up to `size`, that fit. Only a count that was tried is returned, or 0."""
    # Over a power of two, so that texts which begin alike are tried, and cut, at the same places.
    return (
        size
        if fits(size)
        else bisect_left(range(1, 1 << size.bit_length()), True, key=lambda n: n > size or not fits(n))
    )


def _ending(prompt: Prompt, characters: int) -> Prompt:
    if isinstance(prompt, str):
        return prompt[len(prompt) - characters :]
    text = prompt[-1]["content"]
    return [*prompt[:-1], {**prompt[-1], "content": text[len(text) - characters :]}]


def _flattened(prompt: list[Message]) -> list[Message]:
    """The same words as turns of the user and the assistant in alternation, which every template takes."""
    turns: list[Message] = [{"role": "user", "content": ""}]
    for message in prompt:
        if (role := "assistant" if message["role"] == "assistant" else "user") != turns[-1]["role"]:
            turns.append({"role": role, "content": ""})
        turns[-1]["content"] = f"{turns[-1]['content']}\n\n{shown_turn(message)}".removeprefix("\n\n")
    return turns


def _sequence(encoder: Encoder, prompt: Prompt, reply: Reply) -> TokenSequence:
    tokenizer, as_text = encoder.tokenizer, {"split_special_tokens": True, "verbose": False}
    if isinstance(prompt, str):
        encoded = tokenizer(prompt + reply.shown, **as_text)
    elif tokenizer.chat_template:
        encoded = {"input_ids": encoder.tokens(encoder.template.render(answered(encoder.lifted(prompt), reply)))}
    else:
        # BERT-style models take the two sides as a pair. Lists, because a lone empty reply would mean "no pair".
        turns = [f"{turn['role']}: " * (len(prompt) > 1) + shown_turn(turn) for turn in prompt]
        encoded = {name: rows[0] for name, rows in tokenizer(["\n".join(turns)], [reply.shown], **as_text).items()}
    ids = np.array(encoded["input_ids"] or [tokenizer.eos_token_id], dtype=np.int32)
    segments = np.array(encoded["token_type_ids"], dtype=np.int8) if "token_type_ids" in encoded else None
    # A decoder is read before a closing end token, where a base model's state has all but forgotten the text. The
    # template of a reward model trained here stops at the reply's last token; raw text may still get an end token.
    decoder = bool(tokenizer.chat_template) and not tokenizer.cls_token
    ended = decoder and len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return TokenSequence(ids, np.array([len(ids) - 1 - ended], dtype=np.int32), segments)
