"""What replies are like, apart from their scores. Each measure is a column with a number for every reply."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

type Measured = dict[str, Any]  # a reply or a step, with its figures
type Columns = Mapping[str, Sequence[float]]
NOT_NUMBERS = ("reply", "reasoning", "tool_calls", "tokens", "sampled")
MEMBER = "member/"  # then an ensemble's name and a number: the column of one of its models


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def repetition(tokens: Sequence[int]) -> float:
    """The share of a reply's token triples that it has used before."""
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


def novelties(replies: Sequence[Sequence[int]]) -> list[float]:
    """Each reply's part in distinct-2 (Li et al., 2016): a token pair that is used n times counts 1/n each time.

    A reply's start counts as a token, so that replies of one token have a pair.
    """
    pairs = [list(pairwise([-1, *tokens])) for tokens in replies]
    uses = Counter(pair for each in pairs for pair in each)
    return [sum(1 / uses[pair] for pair in each) / len(each) for each in pairs]


def with_traits(rows: Sequence[Measured], distinct: int | None = None) -> list[Measured]:
    """One model's rows, with the traits of their `tokens`.

    If the rows go round `distinct` prompts, diversity is within each round, so a prompt's replies may agree.
    """
    size, tokens = distinct or len(rows) or 1, [row["tokens"] for row in rows]
    novel = [each for start in range(0, len(rows), size) for each in novelties(tokens[start : start + size])]
    return [
        row | {"length": len(row["tokens"]), "repetition": repetition(row["tokens"]), "diversity": novelty}
        for row, novelty in zip(rows, novel, strict=True)
    ]


def columns_of(rows: Sequence[Measured]) -> dict[str, list[float]]:
    columns = {name: [float(row[name]) for row in rows] for name in rows[0] if name not in NOT_NUMBERS}
    return columns | {"empty": [float(not (row["reply"].strip() or row.get("tool_calls"))) for row in rows]}


def means_of(columns: Columns) -> dict[str, float]:
    """Means over replies, except that diversity and perplexity are over tokens."""
    means = {name: float(np.mean(values)) for name, values in columns.items()}
    means["diversity"] = float(np.average(columns["diversity"], weights=columns["length"]))
    if "loss" in means:
        means["perplexity"] = perplexity(means.pop("loss") / means["length"])
    return means
