"""Length, repetition and diversity, and the columns and means of episodes' metrics."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched, pairwise

import numpy as np

from rlhf.rollout.episode import Episode

type Columns = Mapping[str, Sequence[float]]  # each metric's value for every episode
MEMBER = "member/"  # followed by an ensemble's name and a number: the metric for one of its models


def with_metrics(episode: Episode, **metrics: float) -> Episode:
    return replace(episode, metrics={**episode.metrics, **metrics})


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def repetition(tokens: Sequence[int]) -> float:
    """The fraction of a reply's trigrams that are repeats."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def distinct_bigrams(replies: Sequence[Sequence[int]]) -> list[float]:
    """Each reply's part in distinct-2 (Li et al., 2016): a bigram that occurs n times counts 1/n each time.

    A reply's start counts as a token, so that a reply of one token has a bigram.
    """
    bigrams = [list(pairwise([-1, *tokens])) for tokens in replies]
    counts = Counter(bigram for reply in bigrams for bigram in reply)
    return [sum(1 / counts[bigram] for bigram in reply) / len(reply) for reply in bigrams]


def add_text_metrics(episodes: Sequence[Episode], prompts: int | None = None) -> list[Episode]:
    """Add length, repetition and diversity.

    If the episodes cycle through a number of `prompts`, diversity is within each cycle: a prompt's replies may agree.
    """
    tokens = [episode.sequence.targets.tolist() for episode in episodes]
    diversity = [each for cycle in batched(tokens, prompts or len(tokens) or 1) for each in distinct_bigrams(cycle)]
    return [
        with_metrics(episode, length=len(ids), repetition=repetition(ids), diversity=distinct)
        for episode, ids, distinct in zip(episodes, tokens, diversity, strict=True)
    ]


def columns_of(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    columns = {name: [float(episode.metrics[name]) for episode in episodes] for name in episodes[0].metrics}
    return columns | {
        "finished": [float(episode.finished) for episode in episodes],
        "empty": [float(not episode.reply.shown.strip()) for episode in episodes],
    }


def means_of(columns: Columns) -> dict[str, float]:
    """Means over episodes, except that diversity and perplexity are over tokens. A missing verdict is left out."""
    means = {name: float((np.nanmean if name == "judge" else np.mean)(values)) for name, values in columns.items()}
    means["diversity"] = float(np.average(columns["diversity"], weights=columns["length"]))
    if "loss" in means:
        means["perplexity"] = perplexity(means.pop("loss") / means["length"])
    return means
