"""Tokenise a prompt and its replies for a reward model or classifier, using that model's own tokenizer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from rlhf.data.encoding import Encoder, TokenSequence, drop_oldest_turns
from rlhf.data.messages import answered, turn_text
from rlhf.data.records import Message, Prompt, Reply
from rlhf.data.row import Malformed, Unusable
from rlhf.errors import UserError

NO_REPLY = Reply("")


def check_scorable(encoder: Encoder, conversation: list[Message]) -> None:
    """Like `ChatTemplate.check`, but allow unsupported tool calls, which a reward model reads as plain text."""
    if encoder.tokenizer.chat_template:
        with suppress(Unusable):
            encoder.template.check(conversation)


def stored_scoring_sequences(
    encoder: Encoder, prompt: Prompt, replies: Sequence[Reply]
) -> tuple[list[TokenSequence], bool]:
    """`scoring_sequences` for replies from a file, whose reasoning or calls may be written as tags in their text."""
    if not isinstance(prompt, str):
        replies = [encoder.parser.parse_tags(reply) for reply in replies]
    return scoring_sequences(encoder, prompt, replies)


def scoring_sequences(encoder: Encoder, prompt: Prompt, replies: Sequence[Reply]) -> tuple[list[TokenSequence], bool]:
    """A sequence for each reply, without its reasoning and scored at its last token, and whether any was truncated.

    All the replies get the same prompt. Truncation drops its oldest turns first, then the start of its last turn.
    The replies are truncated only if they would leave the prompt less than a quarter of the available tokens.
    """
    replies = [Reply(reply.text, tool_calls=reply.tool_calls) for reply in replies]
    if not isinstance(prompt, str) and encoder.tokenizer.chat_template:
        try:
            for reply in replies:
                encoder.template.check(answered(prompt, reply))
        except (Malformed, Unusable):  # the policy's template accepted it, so it must still be scored
            prompt, replies = _flattened(prompt), [Reply(reply.shown) for reply in replies]
    sequences = [_sequence(encoder, prompt, reply) for reply in replies]
    if all(len(sequence.ids) <= encoder.max_length for sequence in sequences):
        return sequences, False

    def fits(prompt: Prompt, reply: Reply, limit: int = encoder.max_length) -> bool:
        return len(_sequence(encoder, prompt, reply).ids) <= limit

    longest = replies[int(np.argmax([len(sequence.ids) for sequence in sequences]))]
    if not isinstance(prompt, str):
        prompt = drop_oldest_turns(prompt, lambda turns: fits(turns, longest))
        if not fits(_tail(prompt, 0), NO_REPLY, encoder.max_length * 3 // 4):
            # Its system prompt, tools or calls leave too little room.
            last_user = max((i for i, turn in enumerate(prompt) if turn["role"] == "user"), default=0)
            prompt = [{"role": "user", "content": "\n\n".join(map(turn_text, prompt[last_user:]))}]
    overhead = len(_sequence(encoder, _tail(prompt, 0), NO_REPLY).ids)
    if overhead >= encoder.max_length:
        raise UserError(f"the chat template and system prompt alone take {overhead} tokens; raise max_length.")
    reserved = overhead + (encoder.max_length - overhead) // 4
    size = len(prompt if isinstance(prompt, str) else prompt[-1]["content"])
    kept = _max_fit(size, lambda n: fits(_tail(prompt, n), longest) or fits(_tail(prompt, n), NO_REPLY, reserved))
    short = _tail(prompt, kept)

    def truncated(reply: Reply) -> Reply:
        if fits(short, reply):
            return reply
        text = reply.shown
        return Reply(text[: _max_fit(len(text), lambda n: fits(short, Reply(text[:n])))])

    return [_sequence(encoder, short, truncated(reply)) for reply in replies], True


def _max_fit(size: int, fits: Callable[[int], bool]) -> int:
    """The maximum number of characters, up to `size`, that fit. The result has been tested with `fits`, or is 0."""
    if fits(size):
        return size
    # The search range is a power of two, so that texts with a common prefix are probed and cut at the same points.
    return bisect_left(range(1, 1 << size.bit_length()), True, key=lambda n: n > size or not fits(n))


def _tail(prompt: Prompt, characters: int) -> Prompt:
    if isinstance(prompt, str):
        return prompt[len(prompt) - characters :]
    text = prompt[-1]["content"]
    return [*prompt[:-1], {**prompt[-1], "content": text[len(text) - characters :]}]


def _flattened(prompt: list[Message]) -> list[Message]:
    """Rewrite a conversation as alternating user and assistant turns, which every chat template accepts."""
    turns: list[Message] = [{"role": "user", "content": ""}]
    for message in prompt:
        if (role := "assistant" if message["role"] == "assistant" else "user") != turns[-1]["role"]:
            turns.append({"role": role, "content": ""})
        turns[-1]["content"] = f"{turns[-1]['content']}\n\n{turn_text(message)}".removeprefix("\n\n")
    return turns


def _sequence(encoder: Encoder, prompt: Prompt, reply: Reply) -> TokenSequence:
    tokenizer, as_text = encoder.tokenizer, {"split_special_tokens": True, "verbose": False}
    if isinstance(prompt, str):
        encoded = tokenizer(prompt + reply.shown, **as_text)
    elif tokenizer.chat_template:
        encoded = {"input_ids": encoder.tokens(encoder.template.render(answered(encoder.parse_tags(prompt), reply)))}
    else:
        # BERT-style models take the two sides as a pair. Lists, because a lone empty reply would mean "no pair".
        turns = [f"{turn['role']}: " * (len(prompt) > 1) + turn_text(turn) for turn in prompt]
        encoded = {name: rows[0] for name, rows in tokenizer(["\n".join(turns)], [reply.shown], **as_text).items()}
    ids = np.array(encoded["input_ids"] or [tokenizer.eos_token_id], dtype=np.int32)
    segments = np.array(encoded["token_type_ids"], dtype=np.int8) if "token_type_ids" in encoded else None
    # A decoder is scored before a final EOS token, where a base model's hidden state says little about the text.
    # The template of a reward model trained here ends at the reply's last token, but raw text may still get an EOS.
    decoder = bool(tokenizer.chat_template) and not tokenizer.cls_token
    ended = decoder and len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return TokenSequence(ids, np.array([len(ids) - 1 - ended], dtype=np.int32), segments)
