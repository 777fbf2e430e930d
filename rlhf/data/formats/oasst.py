"""OpenAssistant: trees of messages, nested or flat. Rank 0 is best, among the replies to one message."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rlhf.data.formats.base import Format, Outcome, comparison_from, replies_to
from rlhf.data.messages import conversation
from rlhf.data.records import Message
from rlhf.data.row import Malformed, Row, Sample, Unusable, is_true, label, number

MAX_TURNS = 200  # each comparison repeats the turns before it, so a thread's cost is quadratic


class _Node(NamedTuple):
    id: str | None
    parent: Any
    message: Message
    rank: float | None
    deleted: bool
    model: str | None
    place: str


class _Siblings(Row):
    """The assistant's replies to one message, and the tree that they are in."""


class Oasst(Format):
    name = "oasst"
    aliases = ("openassistant",)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("parent_id", "role", "text") or isinstance(sample.get("prompt.replies"), list)

    def gather(self, rows: Iterator[Row]) -> Iterator[Row]:
        flat: dict[Any, _Node] = {}
        for row in rows:
            try:
                nodes = _nodes(row)
            except (Malformed, Unusable):
                yield row  # `votes` raises the same error, which is then reported with this row's line
                continue
            if row.has("prompt"):
                yield from _siblings(nodes)
            else:
                flat |= nodes
        yield from _siblings(flat)

    def votes(self, row: Row) -> Iterator[Outcome]:
        if not isinstance(row, _Siblings):
            _nodes(row)
        nodes: dict[Any, _Node] = row.fields["nodes"]
        siblings: list[_Node] = [node for node in row.fields["siblings"] if not node.deleted]
        thread = _thread(nodes, row.fields["parent"])
        if len(siblings) < 2:
            raise Unusable("fewer than two replies")
        prompt = [node.message for node in thread]
        replies = replies_to(prompt, [node.message["content"] for node in siblings], [node.model for node in siblings])
        yield comparison_from(prompt, replies, [node.rank for node in siblings], highest_wins=False, id=thread[-1].id)


def _nodes(row: Row) -> dict[Any, _Node]:
    """A flat row's message keyed by its id, or a tree's messages keyed by number, since they may have no ids."""
    if not row.has("prompt"):
        node = _node(row, label(row.get("parent_id")))
        if node.id is None:
            raise Malformed("the message has no message_id")
        return {node.id: node}
    nodes: dict[Any, _Node] = {}
    waiting: list[tuple[Row, int | None]] = [(row.inner(row.need("prompt")), None)]
    while waiting:
        message, parent = waiting.pop()
        replies = message.each("replies") if message.has("replies") else []
        waiting += [(reply, len(nodes)) for reply in reversed(replies)]
        nodes[len(nodes)] = _node(message, parent)
    return nodes


def _node(row: Row, parent: Any) -> _Node:
    (message,) = conversation({"role": row.need("role"), "content": row.need("text")})
    id_, deleted = label(row.get(row.column("message_id", "id"))), is_true(row.get("deleted"))
    return _Node(id_, parent, message, number(row.get("rank")), deleted, label(row.get("model_name")), row.place)


def _siblings(nodes: dict[Any, _Node]) -> Iterator[Row]:
    replies: dict[Any, list[_Node]] = {}
    for node in nodes.values():
        if node.message["role"] == "assistant":
            replies.setdefault(node.parent, []).append(node)
    for parent, siblings in replies.items():
        yield _Siblings({"nodes": nodes, "parent": parent, "siblings": siblings}, siblings[0].place)


def _thread(nodes: dict[Any, _Node], key: Any) -> list[_Node]:
    thread: list[_Node] = []
    while key is not None or not thread:
        if key not in nodes:
            raise Unusable("an earlier message is missing")
        if nodes[key].deleted:
            raise Unusable("an earlier message was deleted")
        if len(thread) == MAX_TURNS:
            raise Malformed(f"the conversation is over the limit of {MAX_TURNS} turns, or its parents form a loop")
        thread.append(nodes[key])
        key = nodes[key].parent
    return thread[::-1]
