"""Any number of policies on held-out prompts: who wins, how sure that is, and what their replies are like."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from rlhf.config import SharedConfig
from rlhf.data.formats.base import FIRST, SECOND, TIE
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data, read_prompt_rows
from rlhf.data.records import Candidates, Comparison, Prompt, PromptRow, Reply
from rlhf.data.splits import conversation_keys, past_common_openings, prefix_keys
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.evaluation.compared import Compared, Standing, asking_in_words
from rlhf.evaluation.config import CompareConfig
from rlhf.evaluation.entrants import Entrant, entrants_of
from rlhf.evaluation.intervals import mean_interval
from rlhf.evaluation.judges import JudgeLike, judge_of
from rlhf.evaluation.judges.base import Judge, Verdict, scores_by
from rlhf.evaluation.metrics import Measured, columns_of, means_of
from rlhf.evaluation.win_rates import WinRate, win_rate
from rlhf.models.folders import read_notes
from rlhf.models.lineage import is_recorded, seen_by
from rlhf.ratings.leaderboard import RatingConfig, rate
from rlhf.ratings.votes import votes_in
from rlhf.rewards.config import JudgeConfig, Reward
from rlhf.rewards.scorer import Term, probe, wanted_by
from rlhf.rewards.sources import RewardLike, terms_of
from rlhf.rollout.policies import PolicySet

RANKS = {1.0: FIRST, 0.5: TIE, 0.0: SECOND}


def compare(
    models: Sequence[str | os.PathLike] | Mapping[str, str | os.PathLike],
    prompts: Data,
    judge: JudgeLike,
    config: CompareConfig | None = None,
    judge_config: JudgeConfig | None = None,
    *,
    rewards: Sequence[RewardLike] = (),
    running: SharedConfig | None = None,
) -> Compared:
    """Every model answers the same prompts, and the judge decides between each two. The first is the baseline.

    A mapping gives the models names. The sum of `rewards` is reported for each, and picks for `config.best_of`.
    `running` has every model's precision, and the policies' `quantize` and `micro_batch_tokens`.
    """
    if isinstance(models, str | os.PathLike) or not models:
        raise UserError("compare takes a list of models: Hub names or folders.")
    config, tally, prompts = (
        config or CompareConfig(),
        Tally(),
        list(prompts) if isinstance(prompts, Iterator) else prompts,
    )
    if config.best_of and not rewards:
        raise UserError("best-of-n needs a reward to pick by: give --reward, or in Python `rewards`.")
    policies = PolicySet(models, config, config.chat, running)
    scoring = SharedConfig(precision=policies.running.precision)
    asked = judge_of(judge, judge_config or JudgeConfig(), prompts, scoring)
    measures = _measures(rewards, config, scoring)
    kept, ids = policies.fitting(_held_out(prompts, policies, asked, measures["reward"], config, tally), tally)
    asked.probe(kept[0])
    probe(measures["reward"], kept[0].prompt, kept[0].columns)

    samples = config.samples or 1
    asking = [row for row in kept for _ in range(samples)]
    entrants = entrants_of(policies, asking, ids, config.best_of, measures["reward"])
    gc.collect()  # the policies, before the judge loads
    pairs = list(combinations(range(len(entrants)), 2))
    judged = dict(zip(pairs, asked.verdicts(asking, [each.parsed for each in entrants], pairs), strict=True))
    verdicts = [
        _record(row.prompt, tuple(entrants[at].reply(n) for at in pair), each[n], asked.name)
        for n, row in enumerate(asking)
        for pair, each in judged.items()
    ]
    votes = list(votes_in(verdict for verdict in verdicts if isinstance(verdict, Comparison)))
    if pairs and not votes:
        raise UserError(f"the judge {asked.name} gave no verdict: {asking_in_words(asked.account())}")

    standings = list(_standings(entrants, asking, asked, judged, measures))
    ratings = rate(votes, RatingConfig(seed=config.seed, largest_group=True)).ratings if votes else []
    against = [each.name for each in entrants if set(asked.origins) & set(each.origins)]
    about = {"name": asked.name, "trained_against": against, **asked.account()}
    sampling = {"samples": samples, "temperature": policies.temperature, "max_new_tokens": policies.max_new_tokens}
    return Compared(standings, ratings, verdicts, about, sampling, tally, _unchecked(policies, asked))


def _measures(rewards: Sequence[RewardLike], config: CompareConfig, running: SharedConfig) -> dict[str, list[Term]]:
    """The scores that are reported beside the judge's."""
    toxicity = [Reward(model=config.toxicity_model, label="toxic", reply_only=True)] if config.toxicity else []
    return {"reward": terms_of(rewards, running), "toxicity": terms_of(toxicity, running)}


def _held_out(
    data: Data, policies: PolicySet, judge: Judge, rewards: Sequence[Term], config: CompareConfig, tally: Tally
) -> list[PromptRow]:
    folders = [*policies.folders, *judge.folders, *(model.name for term in rewards for model in term.models)]
    seen, wanted = seen_by(*folders * config.held_out), judge.wanted | wanted_by(rewards)
    read = list(read_prompt_rows(data, tally, chat=policies.chat, wanted=wanted, check=policies.check))
    rows: dict[Any, tuple[int, PromptRow]] = {}
    prefixes = [prefix_keys(row.prompt) for row in read]
    for row, own, key in zip(read, prefixes, past_common_openings(prefixes), strict=True):
        if seen.has(own, key):
            tally.drop("a model or the judge was trained on it")
        elif rows.setdefault(prompt_key(row.prompt), (key, row))[1] is not row:
            tally.drop("repeated prompt")
    if not rows:
        raise UserError(f"no prompt is held out: {tally}. Give other prompts, or use these with `--held-out false`.")
    if len(rows) > config.limit:
        tally.drop("past --limit", count=len(rows) - config.limit)
    return [row for _, row in sorted(rows.values(), key=lambda each: each[0])[: config.limit]]


def _unchecked(policies: PolicySet, judge: Judge) -> list[str]:
    models = [*zip(policies.names, policies.folders, strict=True), *((judge.name, folder) for folder in judge.folders)]
    return list(dict.fromkeys(name for name, folder in models if read_notes(folder) and not is_recorded(folder)))


def _standings(
    entrants: Sequence[Entrant],
    asking: Sequence[PromptRow],
    judge: Judge,
    judged: Mapping[tuple[int, int], Sequence[Verdict]],
    measures: Mapping[str, Sequence[Term]],
) -> Iterator[Standing]:
    prompts, replies = [row.prompt for row in asking], [each.parsed for each in entrants]
    scores = {name: np.array(scores_by(terms, asking, replies, name)) for name, terms in measures.items() if terms}
    for at, entrant in enumerate(entrants):
        figures = _traits(entrant.rows) | _mean("score", judge.scores(at), prompts)
        for name, each in scores.items():
            figures |= _mean(name, each[at], prompts)
        yield Standing(
            entrant.name, _wins(judged[0, at], entrant.replies, entrants[0].replies, prompts) if at else None, **figures
        )


def _record(prompt: Prompt, replies: tuple[Reply, ...], verdict: Verdict, judge: str) -> Comparison | Candidates:
    if verdict.share is None:
        return Candidates(prompt, replies)
    return Comparison(prompt, replies, RANKS[verdict.share], f"model:{judge}", meta=verdict.meta or None)


def _wins(
    verdicts: Sequence[Verdict], ours: Sequence[str], theirs: Sequence[str], prompts: Sequence[Prompt]
) -> WinRate | None:
    """The verdicts have our reply second."""
    rows = zip(verdicts, ours, theirs, conversation_keys(prompts), strict=True)
    judged = [(1 - verdict.share, *rest) for verdict, *rest in rows if verdict.share is not None]
    return win_rate(*zip(*judged, strict=True)) if judged else None


def _traits(rows: Sequence[Measured]) -> dict[str, Any]:
    means = means_of(columns_of(rows))
    unfinished = 1 - means.pop("finished")
    return means | {"unfinished": unfinished}


def _mean(name: str, scores: np.ndarray | None, prompts: Sequence[Prompt]) -> dict[str, float]:
    """With its interval, which one prompt alone does not give."""
    figures = () if scores is None else mean_interval(scores, conversation_keys(prompts))
    return {name + end: each for end, each in zip(("", "_low", "_high"), figures, strict=False) if np.isfinite(each)}
