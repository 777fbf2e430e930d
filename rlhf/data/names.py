"""Column names that are recognised without flags, normalised as by `row.plain`."""

import re
from collections.abc import Iterable, Sequence

from rlhf.data.row import plain

CONVERSATION = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "question", "instruction", "query", "prompts", "questions", "instructions")
CONTEXT = ("input", "context")
LAST_RESORT_PROMPT = ("input", "context", "user", "human", "q", "text")
SYSTEM = ("system", "systemprompt", "systemmessage")
REPLY = ("answer", "response", "output", "completion", "reply", "assistant", "answers", "responses")
WINNER = (
    *("winner", "best", "better", "preferred", "preference", "choice", "chosen", "vote", "verdict", "label"),
    *("selected", "pick", "whichisbetter", "bestanswer", "betteranswer", "preferredanswer", "bestresponse"),
    *("betterresponse", "preferredresponse", "bestreply", "betterreply", "preferredreply"),
)
SCORE = ("score", "rating", "grade", "stars")
RANK = ("rank", "ranking")
MODEL = ("model", "modelname", "policy")
VOTER = ("annotator", "labeler", "labeller", "rater", "worker", "judge", "reviewer", "voter")
GROUP = ("comparisonid", "groupid", "pairid")
ANNOTATOR = (*VOTER, *(f"{name}id" for name in VOTER))
RIGHT_AND_WRONG = tuple(
    (right + stem + plural, wrong + stem + plural)
    for plural in ("s", "")
    for stem in ("answer", "response")
    for right, wrong in (("correct", "incorrect"), ("correct", "wrong"), ("right", "wrong"), ("good", "bad"))
)

# Words that may accompany a side's mark in a column name or a vote, as in "Answer A" or "left_reply".
WORDED_STEMS = (*REPLY[:6], "option", "candidate", "text", "result", "summary", "generation")
REPLY_STEMS = (*WORDED_STEMS, "")

# A mark tells the compared replies apart: the "a" of `answer_a`. Each family lists its marks in order of position.
MARKS = (
    tuple("abcdefgh"),
    ("left", "right"),
    ("first", "second", "third", "fourth"),
    ("x", "y"),
    tuple(str(n) for n in range(21)),
)
_MARK = "|".join(mark for family in MARKS for mark in family)


def side_mark(name: str, stems: tuple[str, ...]) -> tuple[str, str] | None:
    """Split a name such as `Answer B`, `left_score` or `answer_b_score` into one of the stems and a mark."""
    stem, name = "|".join(stems), plain(name)
    if match := re.fullmatch(f"({stem})({_MARK})", name):
        return match[1], match[2]
    if match := re.fullmatch(f"({_MARK})({stem})", name):
        return match[2], match[1]
    if "" not in stems and (match := re.fullmatch(f"(?:{'|'.join(REPLY)})({_MARK})({stem})", name)):
        return match[2], match[1]
    return None


def family_of(mark: str) -> tuple[str, ...]:
    return next(family for family in MARKS if mark in family)


def marks_of(columns: Sequence[str]) -> list[str] | None:
    """Each column's mark, if the names differ only by marks of one family: `out_2`, `out_1` gives 2, 1."""
    readings = []
    for name in map(plain, columns):
        reading = {}
        for family in MARKS:
            for mark in family:
                if name.endswith(mark):
                    reading[family, name.removesuffix(mark), ""] = mark
                if name.startswith(mark):
                    reading[family, "", name.removeprefix(mark)] = mark
        readings.append(reading)
    shared = [pattern for pattern in readings[0] if all(pattern in reading for reading in readings)]
    return [reading[shared[0]] for reading in readings] if shared else None


def marked_sets(columns: Iterable[str], stems: tuple[str, ...]) -> list[dict[str, str]]:
    """Each set of columns such as `answer_a`, `answer_b`, as {mark: column} in the marks' order."""
    sets: dict[tuple[str, tuple[str, ...]], dict[str, str]] = {}
    for column in columns:
        if found := side_mark(column, stems):
            sets.setdefault((found[0], family_of(found[1])), {})[found[1]] = column
    return [
        {mark: found[mark] for mark in family if mark in found} for (_, family), found in sets.items() if len(found) > 1
    ]


def is_known(name: str) -> bool:
    """Whether a cell looks like a column name that some format uses."""
    whole = (*CONVERSATION, *PROMPT, *LAST_RESORT_PROMPT, *SYSTEM, *REPLY, *WINNER, *SCORE, *RANK, *MODEL, *ANNOTATOR)
    if plain(name) in (*whole, "rejected", "id") or any(plain(name) in pair for pair in RIGHT_AND_WRONG):
        return True
    return not plain(name).isdecimal() and side_mark(name, (*REPLY_STEMS, *MODEL)) is not None
