"""The column names that need no flags, in the plain spelling of `row.plain`."""

import re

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
ANNOTATOR = (*VOTER, *(f"{name}id" for name in VOTER))

# What may stand beside a side's mark in a reply's column or in a vote: "Answer A", "left_reply".
REPLY_STEMS = (*REPLY[:6], "option", "candidate", "text", "result", "summary", "generation", "")

# Each way of marking sides, in order. A mark means a position only within its own family.
MARKS = (
    tuple("abcdefgh"),
    ("left", "right"),
    ("first", "second", "third", "fourth"),
    ("x", "y"),
    tuple(str(n) for n in range(21)),
)
_MARK = "|".join(mark for family in MARKS for mark in family)


def side_mark(name: str, stems: tuple[str, ...]) -> tuple[str, str] | None:
    """The stem and the mark of a name such as `Answer B` or `left_score`, if it has one of these stems."""
    stem, name = "|".join(stems), plain(name)
    if match := re.fullmatch(f"({stem})({_MARK})", name):
        return match[1], match[2]
    if match := re.fullmatch(f"({_MARK})({stem})", name):
        return match[2], match[1]
    return None


def is_known(name: str) -> bool:
    """Whether a cell reads like the name of a column that some layout uses."""
    whole = (*CONVERSATION, *PROMPT, *LAST_RESORT_PROMPT, *SYSTEM, *REPLY, *WINNER, *SCORE, *RANK, *MODEL, *ANNOTATOR)
    if plain(name) in (*whole, "rejected", "id"):
        return True
    return not plain(name).isdecimal() and side_mark(name, (*REPLY_STEMS, *MODEL)) is not None
