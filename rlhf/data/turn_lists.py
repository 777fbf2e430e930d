"""Arena 55k's conversations: each cell is a JSON list, with a text for each turn."""

from typing import Any

from rlhf.data.messages import turn
from rlhf.data.records import Message
from rlhf.data.row import Malformed, Row, Unusable, sequence, text, unpacked

PROMPT, REPLIES = "prompt", ("response_a", "response_b")


def has_turn_lists(sample: Row) -> bool:
    return all(_is_turn_list(unpacked(sample.get(column))) for column in (PROMPT, *REPLIES))


def _is_turn_list(value: Any) -> bool:
    return isinstance(value, list) and all(item is None or isinstance(item, str) for item in value)


def first_question(row: Row) -> str:
    return text(next(iter(sequence(row.need(PROMPT))), ""))


def conversation_in(row: Row, column: str) -> list[Message]:
    """Interleave the row's questions with the replies in `column`."""
    questions, replies = sequence(row.need(PROMPT)), sequence(row.need(column))
    if not replies or None in replies:
        raise Unusable("missing reply")
    if len(questions) != len(replies):
        raise Malformed(f"there are {len(questions)} questions, but {len(replies)} replies in {column}")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in zip(questions, replies, strict=True))
    return [turn(role, text(content)) for pair in turns for role, content in pair]
