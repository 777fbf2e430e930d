"""Choose which pairs of replies to show to labellers, and in what order."""

import hashlib
import json
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, product

import numpy as np

from rlhf.console import progress
from rlhf.data.messages import turn_text
from rlhf.data.records import Candidates, Message, Prompt, Reply
from rlhf.data.tally import Tally
from rlhf.errors import UserError

MAX_PAIRS = 200_000
SCORING_BATCH_SIZE = 64
NO_PAIRS = "no prompt has two different replies. Sample more replies, from more models or at a higher temperature."

type Scores = Callable[[list[Prompt], list[str | Reply]], Sequence[float]]


@dataclass(frozen=True, slots=True)
class Pair:
    """Two different replies, sorted by text, so that neither their order nor the ids reveal which model wrote them."""

    id: str
    prompt_id: str
    prompt: Prompt
    replies: tuple[Reply, Reply]

    def shown(self, flipped: bool) -> tuple[Reply, Reply]:
        return (self.replies[1], self.replies[0]) if flipped else self.replies


def id_of(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()


def turns(prompt: Prompt) -> list[Message]:
    """The prompt as turns for a labeller to read."""
    if isinstance(prompt, str):
        return [Message(role="text to continue", content=prompt)]
    return [Message(role=message["role"], content=turn_text(message)) for message in prompt]


def groups_of(candidates: Iterable[Candidates], seed: int, tally: Tally | None = None) -> list[Candidates]:
    """Each row's distinct replies, sorted by text. Rows with fewer than two are dropped."""
    groups = []
    for row in candidates:
        prompt_id = id_of(row.prompt)
        # If several models wrote the same text, credit a random one, so that the first model is not favoured.
        shuffled = sorted((id_of(seed, prompt_id, i), reply) for i, reply in enumerate(row.replies))
        distinct = {reply.shown.strip(): reply for _, reply in shuffled}
        if len(distinct) > 1:
            groups.append(Candidates(row.prompt, tuple(distinct[text] for text in sorted(distinct))))
        elif tally is not None:
            tally.drop("no two different replies")
    return groups


def count_pairs(groups: Sequence[Candidates], per_prompt: int | None = None) -> int:
    """An upper bound on the number of pairs. Rows that repeat a prompt may make fewer."""
    return sum(min(math.comb(len(group.replies), 2), per_prompt or sys.maxsize) for group in groups)


def make_pairs(
    groups: Sequence[Candidates], seed: int, per_prompt: int | None = None, rewards: Sequence[Scores] = ()
) -> list[Pair]:
    """Every pair of replies in each group, or at most `per_prompt` of them.

    They are shuffled, and each prompt appears once before any repeats. With `rewards`, the most uncertain come first.
    """
    pairs: dict[str, Pair] = {}
    scores = _scores(groups, rewards)
    # Groups are cut early only if all the pairs would not fit, because that selects different pairs from a final cut.
    limit = per_prompt if per_prompt and count_pairs(groups) > MAX_PAIRS else None
    for group in groups:
        prompt_id, ids = id_of(group.prompt), [id_of(reply.shown.strip()) for reply in group.replies]
        firsts, seconds = np.triu_indices(len(ids), 1)
        kept = np.arange(len(firsts))
        if limit and rewards:
            group_scores = np.array([scores[prompt_id, reply.shown] for reply in group.replies])  # [replies, models]
            kept = _most_uncertain_first(group_scores[firsts] - group_scores[seconds])[:limit]
        elif limit:
            kept = np.array(random.Random(id_of(seed, prompt_id)).sample(range(len(kept)), min(limit, len(kept))))
        for a, b in zip(firsts[kept].tolist(), seconds[kept].tolist(), strict=True):
            pair_id = id_of(prompt_id, ids[a], ids[b])
            pairs.setdefault(pair_id, Pair(pair_id, prompt_id, group.prompt, (group.replies[a], group.replies[b])))
    ordered = list(pairs.values())
    random.Random(seed).shuffle(ordered)
    rounds = _rounds(ordered)
    ordered.sort(key=lambda pair: rounds[pair.id])
    if rewards:
        both = np.array([[scores[pair.prompt_id, reply.shown] for reply in pair.replies] for pair in ordered])
        ordered = [ordered[i] for i in _most_uncertain_first(both[:, 0] - both[:, 1]).tolist()]
        rounds = _rounds(ordered)
    return [pair for pair in ordered if per_prompt is None or rounds[pair.id] < per_prompt]


def _most_uncertain_first(margins: np.ndarray) -> np.ndarray:
    """Sort pairs by decreasing uncertainty. `margins` [pairs, models] is the first reply's score minus the second's.

    With one model, uncertainty is a small |margin|. With several, it is the spread of their win probabilities: a pair
    that they all score as even is probably a tie, and a vote on it teaches little.
    """
    certainty = np.abs(margins[:, 0]) if margins.shape[1] == 1 else -np.tanh(margins / 2).std(1)
    return np.argsort(certainty, kind="stable")


def _scores(groups: Sequence[Candidates], rewards: Sequence[Scores]) -> dict[tuple[str, str], list[float]]:
    """Every model's score for each reply, by its prompt's id and its text."""
    if not rewards:
        return {}
    named = ((id_of(group.prompt), group) for group in groups)
    prompts = {(prompt_id, r.shown): (group.prompt, r) for prompt_id, group in named for r in group.replies}
    keys = sorted(prompts)  # keeps a prompt's replies together, so that the model can reuse the shared prefix
    batches = list(batched(keys, SCORING_BATCH_SIZE))
    scores: dict[tuple[str, str], list[float]] = {key: [] for key in keys}
    with progress("Scoring replies", len(rewards) * len(batches)) as advance:
        for reward, batch in product(rewards, batches):
            inputs = [prompts[key] for key in batch]
            replies = [reply if reply.tool_calls else reply.text for _, reply in inputs]
            values = [float(value) for value in reward([prompt for prompt, _ in inputs], replies)]
            if not all(map(math.isfinite, values)):
                raise UserError("the reward model gave a score that is not finite. Try another, or omit --reward.")
            for key, value in zip(batch, values, strict=True):
                scores[key].append(value)
            advance("")
    return scores


def _rounds(pairs: Sequence[Pair]) -> dict[str, int]:
    """For each pair's id, how many pairs of the same prompt come before it."""
    seen: Counter[str] = Counter()
    rounds = {}
    for pair in pairs:
        rounds[pair.id] = seen[pair.prompt_id]
        seen[pair.prompt_id] += 1
    return rounds
