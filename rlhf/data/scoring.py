"""A prompt and its replies as a reward model or classifier reads them: as text, through its own tokenizer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from rlhf.data.encoding import Encoder, Passage, newest_turns
from rlhf.data.messages import answered
from rlhf.data.records import Prompt
from rlhf.errors import UserError


def scoring_passages(encoder: Encoder, prompt: Prompt, replies: Sequence[str]) -> tuple[list[Passage], bool]:
    """A passage for each reply, read at its end; and whether any text was lost.

    The replies keep one prompt between them. It loses its oldest turns first, then the start of its last turn.
    Replies lose their ends only when they would leave the prompt less than a quarter of the room.
    """
    passages = [_passage(encoder, prompt, reply) for reply in replies]
    if all(len(passage.ids) <= encoder.max_length for passage in passages):
        return passages, False

    def fits(prompt: Prompt, reply: str, limit: int = encoder.max_length) -> bool:
        return len(_passage(encoder, prompt, reply).ids) <= limit

    longest = replies[int(np.argmax([len(passage.ids) for passage in passages]))]
    if not isinstance(prompt, str):
        prompt = newest_turns(prompt, lambda turns: fits(turns, longest))
        if not fits(_ending(prompt, 0), "", encoder.max_length * 3 // 4):
            prompt = prompt[-1:]  # its own system prompt leaves too little room
    frame = len(_passage(encoder, _ending(prompt, 0), "").ids)
    if frame >= encoder.max_length:
        raise UserError(f"the chat template and system prompt alone take {frame} tokens; raise max_length.")
    floor = frame + (encoder.max_length - frame) // 4
    size = len(prompt if isinstance(prompt, str) else prompt[-1]["content"])
    kept = _most(size, lambda n: fits(_ending(prompt, n), longest) or fits(_ending(prompt, n), "", floor))
    short = _ending(prompt, kept)

    def opening(reply: str) -> str:
        return reply[: _most(len(reply), lambda n: fits(short, reply[:n]))]

    return [_passage(encoder, short, opening(reply)) for reply in replies], True


def _most(size: int, fits: Callable[[int], bool]) -> int:
    """The most characters, up to `size`, that fit. Only a count that was tried is returned, or 0."""
    return size if fits(size) else bisect_left(range(1, size), True, key=lambda n: not fits(n))


def _ending(prompt: Prompt, characters: int) -> Prompt:
    if isinstance(prompt, str):
        return prompt[len(prompt) - characters :]
    text = prompt[-1]["content"]
    return [*prompt[:-1], {"role": prompt[-1]["role"], "content": text[len(text) - characters :]}]


def _passage(encoder: Encoder, prompt: Prompt, reply: str) -> Passage:
    tokenizer = encoder.tokenizer
    if isinstance(prompt, str):
        encoded = tokenizer(prompt + reply, verbose=False)
    elif tokenizer.chat_template:
        encoded = {"input_ids": encoder.tokens(encoder.render(answered(prompt, reply)))}
    else:
        # BERT-style models take the two sides as a pair. Lists, because a lone empty reply would mean "no pair".
        turns = [turn["content"] if len(prompt) == 1 else f"{turn['role']}: {turn['content']}" for turn in prompt]
        encoded = {name: rows[0] for name, rows in tokenizer(["\n".join(turns)], [reply], verbose=False).items()}
    ids = np.array(encoded["input_ids"] or [tokenizer.eos_token_id], dtype=np.int32)
    segments = np.array(encoded["token_type_ids"], dtype=np.int8) if "token_type_ids" in encoded else None
    # A decoder is read before a closing end token: at that, a base model's state has all but forgotten the text.
    decoder = bool(tokenizer.chat_template) and not tokenizer.cls_token
    ended = decoder and len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return Passage(ids, np.array([len(ids) - 1 - ended], dtype=np.int32), segments)
