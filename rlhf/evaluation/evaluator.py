"""The evaluator behind the guard, the verdict, `compare` and best-of-n. It scores each reply once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt
from rlhf.engine.policy import Policy
from rlhf.evaluation.intervals import credit
from rlhf.evaluation.metrics import MEMBER, with_metrics
from rlhf.rewards.pairwise import PairwiseScorer, Verdict
from rlhf.rewards.scorer import Scorer, weighted_sum
from rlhf.rollout.episode import Episode

type Table = Sequence[Sequence[Episode]]  # table[model][n] answers the n-th prompt


class Evaluator:
    """Each of `metrics`, such as "reward" or "judge", is a weighted sum of scorers. Or the judge is pairwise."""

    def __init__(self, **metrics: Sequence[Scorer]) -> None:
        self.scorers = [scorer for scorers in metrics.values() for scorer in scorers]
        self.pairwise = next((scorer for scorer in self.scorers if isinstance(scorer, PairwiseScorer)), None)
        self.metrics = {name: scorers for name, scorers in metrics.items() if scorers and self.pairwise not in scorers}

    def descriptions(self) -> dict[str, list[dict[str, Any]]]:
        """Who judges, for the report."""
        metrics = self.metrics | ({"judge": [self.pairwise]} if self.pairwise else {})
        return {name: [scorer.description() for scorer in scorers] for name, scorers in metrics.items()}

    def try_out(self, prompt: EncodedPrompt) -> None:
        for scorer in {scorer.key: scorer for scorer in self.scorers}.values():
            scorer.try_out(prompt.prompt, prompt.columns)

    def score(self, table: Table, *names: str) -> list[list[Episode]]:
        """Add these metrics, or all. No scorer is asked again for a score that an episode already has."""
        scored = [list(episodes) for episodes in table]
        for name in names or self.metrics:
            for scorer in self.metrics[name]:
                _add_scores(scored, scorer)
            scored = [[with_metrics(episode, **self._summed(name, episode)) for episode in row] for row in scored]
        return scored

    def _summed(self, name: str, episode: Episode) -> dict[str, float]:
        """The metric and, for the guard, the score of each member of a reward's ensemble."""
        members = {
            f"{MEMBER}{scorer.name}/{n}": scorer.weight * episode.scores[f"{scorer.key}/{n}"]
            for scorer in self.metrics[name]
            for n in range(1, len(scorer.models) + 1)
            if name == "reward" and len(scorer.models) > 1
        }
        return {name: weighted_sum(self.metrics[name], episode.scores), **members}

    def verdicts(self, pairs: Sequence[tuple[Episode, Episode]]) -> list[Verdict]:
        """The judge's, on pairs of scored episodes."""
        if self.pairwise:
            return self.pairwise.compare(pairs)
        scores = [[first.metrics["judge"], second.metrics["judge"]] for first, second in pairs]
        return [Verdict(float(credit(a - b)), {"scores": [a, b]}) for a, b in scores]

    def score_against(self, episodes: Sequence[Episode], *baselines: Sequence[Episode]) -> Table:
        """Score them all. From a pairwise judge, "judge" is an episode's share of the win, or NaN for no verdict.

        A baseline's share is against `episodes`, whose own is against the first baseline.
        """
        episodes, *scored = self.score([episodes, *baselines])
        if not self.pairwise:
            return [episodes, *scored]
        verdicts = iter(self.verdicts([pair for baseline in scored for pair in zip(baseline, episodes, strict=True)]))
        scored = [[with_metrics(e, judge=float(np.float64(next(verdicts).share))) for e in row] for row in scored]
        return [
            [with_metrics(e, judge=1 - b.metrics["judge"]) for e, b in zip(episodes, scored[0], strict=True)],
            *scored,
        ]

    def best_of(self, candidates: Table) -> list[Episode]:
        """Best-of-n (Stiennon et al., 2020): for each prompt, the candidate with the highest reward.

        Whatever the rewards, a reply with text beats an empty one, and a chat reply that stops beats a cut-off one.
        """

        def merit(episode: Episode) -> tuple[bool, bool, float]:
            stops = episode.finished or isinstance(episode.prompt, str)
            return bool(episode.reply.shown.strip()), stops, episode.metrics.get("reward", 0.0)

        scored = self.score(candidates, "reward") if len(candidates) > 1 else candidates
        return [max(episodes, key=merit) for episodes in zip(*scored, strict=True)]


def _add_scores(table: list[list[Episode]], scorer: Scorer) -> None:
    # Equal replies are scored once, so they tie exactly. A prompt's replies go together, so they share its tokens.
    by_prompt = enumerate(zip(*table, strict=True))
    missing = {(n, e.reply.key, e.finished): e for n, row in by_prompt for e in row if scorer.key not in e.scores}
    if not missing:
        return
    with working(f"{scorer.name}: scoring {len(missing):,} replies"):
        columns = scorer.with_members(list(missing.values()))
    keys = [scorer.key, *(f"{scorer.key}/{n}" for n in range(1, len(columns)))]
    scores = dict(zip(missing, zip(*(column.tolist() for column in columns), strict=True), strict=True))
    for episodes in table:
        for n, episode in enumerate(episodes):
            new = dict(zip(keys, scores.get((n, episode.reply.key, episode.finished), ()), strict=False))
            episodes[n] = replace(episode, scores={**new, **episode.scores})


def add_reference_metrics(
    episodes: Sequence[Episode], reference: Policy, kl_temperature: float | None, loss: bool
) -> list[Episode]:
    """Add "kl", at the temperature that they were sampled at, and "loss", the reference's negative log-likelihood."""
    sequences = [episode.sequence for episode in episodes]
    temperatures = filter(None, {kl_temperature, 1.0 if loss else None})
    log_probs = {temperature: reference.sequence_log_probs_of(sequences, temperature) for temperature in temperatures}
    measured = []
    for n, episode in enumerate(episodes):
        kl = {"kl": float(episode.policy_log_probs.sum()) - log_probs[kl_temperature][n]} if kl_temperature else {}
        measured.append(with_metrics(episode, **kl, **({"loss": -log_probs[1.0][n]} if loss else {})))
    return measured


def best_of_kl_bound(n: int) -> float:
    """The KL of best-of-n from the model that sampled the n. It is exact where no two replies tie."""
    return math.log(n) - (n - 1) / n
