"""Anthropic's HH: `chosen` and `rejected` are whole transcripts of "Human:" and "Assistant:" turns."""

import re
from collections.abc import Iterator
from itertools import groupby

from rlhf.data.formats.base import FIRST, Format, Outcome, replies_to
from rlhf.data.messages import ROLES, split_replies, turn
from rlhf.data.records import Comparison, Message
from rlhf.data.row import Malformed, Row, Sample, brief, text

SPEAKER = re.compile(r"\n\n(Human|Assistant):")


class Hh(Format):
    name = "hh"
    aliases = ("anthropic", "anthropic-hh", "hh-rlhf")

    @staticmethod
    def recognises(sample: Sample) -> bool:
        start = sample.get("prompt") or sample.get("chosen")
        return sample.has("chosen", "rejected") and isinstance(start, str) and _is_transcript(start)

    def votes(self, row: Row) -> Iterator[Outcome]:
        # Some copies keep the shared turns in `prompt`.
        start, sides = text(row.get("prompt")), [text(row.need(side)) for side in ("chosen", "rejected")]
        turns, texts = split_replies([_turns(side if side.startswith(start) else start + side) for side in sides])
        # A speaker's name inside a reply makes two turns of one role in a row, which chat templates refuse.
        runs = groupby(turns, key=lambda message: message["role"])
        prompt = [turn(role, "\n\n".join(message["content"] for message in run)) for role, run in runs]
        yield Comparison(prompt, replies_to(prompt, texts), FIRST)


def _is_transcript(value: str) -> bool:
    return value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _turns(transcript: str) -> list[Message]:
    before, *parts = SPEAKER.split("\n\n" + transcript.lstrip())
    if before.strip():
        raise Malformed(f"expected a transcript that starts with 'Human:', not {brief(transcript)}")
    return [turn(ROLES[speaker.lower()], said) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]
