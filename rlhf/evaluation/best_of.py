"""Best-of-n: several replies are drawn, and a reward picks one (Stiennon et al., 2020)."""

import math
from collections.abc import Sequence

from rlhf.data.records import PromptRow
from rlhf.evaluation.judges.base import scores_by
from rlhf.rewards.scorer import Term
from rlhf.rollout.sampler import Drawn


def best_of(prompts: Sequence[PromptRow], drawn: Sequence[Sequence[Drawn]], terms: Sequence[Term]) -> list[int]:
    """Which of each prompt's replies is best.

    Whatever the scores, a reply with text beats an empty one, and a chat reply that stops beats one that is cut off.
    """
    replies = [[each.reply(row.prompt) for each in own] for row, own in zip(prompts, drawn, strict=True)]
    if len(replies[0]) == 1:
        return [0] * len(prompts)
    scores = scores_by(terms, prompts, list(zip(*replies, strict=True)), "best-of-n")

    def merit(at: int, n: int) -> tuple[bool, bool, float]:
        stops = drawn[at][n].finished or isinstance(prompts[at].prompt, str)
        return bool(replies[at][n].shown.strip()), stops, scores[n][at]

    return [max(range(len(own)), key=lambda n: merit(at, n)) for at, own in enumerate(drawn)]


def most_kl(count: int) -> float:
    """From the model that drew them. It is exact where no two replies tie, and otherwise a bound."""
    return math.log(count) - (count - 1) / count
