"""Public data sets that have one pair of replies in each row."""

from collections.abc import Iterator

from rlhf.data.formats.base import (
    FIRST,
    SECOND,
    Format,
    Outcome,
    cell_replies,
    comparison_from,
    ranks_from_code,
    replies_to,
)
from rlhf.data.messages import alternating, as_prompt, is_transcript, split_replies, transcript_turns
from rlhf.data.records import Comparison
from rlhf.data.row import Row, Sample, Unusable, label, text, unpacked


class Hh(Format):
    """Anthropic's HH: `chosen` and `rejected` are whole transcripts of "Human:" and "Assistant:" turns."""

    name = "hh"
    aliases = ("anthropic", "anthropic-hh", "hh-rlhf")

    @staticmethod
    def recognises(sample: Sample) -> bool:
        start = sample.get("prompt") or sample.get("chosen")
        return sample.has("chosen", "rejected") and isinstance(start, str) and is_transcript(start)

    def votes(self, row: Row) -> Iterator[Outcome]:
        # Some copies keep the shared turns in `prompt`.
        start, sides = text(row.get("prompt")), [text(row.need(side)) for side in ("chosen", "rejected")]
        transcripts = [side if side.startswith(start) else start + side for side in sides]
        turns, texts = split_replies(list(map(transcript_turns, transcripts)))
        prompt = alternating(turns)
        yield Comparison(prompt, replies_to(prompt, texts), FIRST)


SHP_REPLIES = ("human_ref_A", "human_ref_B")


class Shp(Format):
    """Stanford Human Preferences: `labels` is 1 where A won."""

    name = "shp"

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("history", *SHP_REPLIES, "labels")

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt = as_prompt(row.need("history"), self.source.is_chat)
        ranks = ranks_from_code(row, "labels", {1: FIRST, 0: SECOND})
        replies = cell_replies(prompt, [row.need(side) for side in SHP_REPLIES])
        yield Comparison(prompt, replies, ranks, id=label(row.get("post_id")))


class Summarize(Format):
    """OpenAI's summarize-from-feedback: `choice` is the index of the better summary."""

    name = "summarize"
    aliases = ("summarize-from-feedback",)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("info", "summaries", "choice")

    def votes(self, row: Row) -> Iterator[Outcome]:
        info, summaries = row.inner(row.need("info")), row.each("summaries")
        if not (body := text(info.get("post") or info.get("article")).strip()):
            raise Unusable("empty prompt")
        prompt = as_prompt(f"{text(info.get('title'))}\n\n{body}\n\nTL;DR:".lstrip(), self.source.is_chat)
        replies = replies_to(prompt, [s.need("text") for s in summaries], [s.get("policy") for s in summaries])
        sides = range(len(replies))
        meanings = {best: tuple(1 + (side != best) for side in sides) for best in sides[:2]}
        ranks = ranks_from_code(row, "choice", meanings)
        yield Comparison(prompt, replies, ranks, label(row.get("worker")), label(info.get("id")))


WEBGPT_REPLIES = ("answer_0", "answer_1")
WEBGPT_SCORES = ("score_0", "score_1")


class WebGpt(Format):
    """WebGPT's comparisons: two answers, of which the higher score wins."""

    name = "webgpt"

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has(*WEBGPT_REPLIES, *WEBGPT_SCORES) and isinstance(unpacked(sample.get("question")), dict)

    def votes(self, row: Row) -> Iterator[Outcome]:
        question = row.inner(row.need("question"))
        prompt = as_prompt(question.need("full_text"), self.source.is_chat)
        replies = cell_replies(prompt, [row.need(side) for side in WEBGPT_REPLIES])
        scores = [row.need(score) for score in WEBGPT_SCORES]
        yield comparison_from(prompt, replies, scores, highest_wins=True, id=label(question.get("id")))
