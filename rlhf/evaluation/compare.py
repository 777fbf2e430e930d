"""Any number of policies on held-out prompts: which wins, how sure that is, and what their replies are like."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched, combinations
from typing import Any

import numpy as np

from rlhf.config import SharedConfig
from rlhf.data.formats.base import FIRST, SECOND, TIE
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data, read_prompt_rows
from rlhf.data.records import Candidates, Comparison, PromptRow
from rlhf.data.splits import conversation_keys
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.evaluation.compared import Compared, Standing
from rlhf.evaluation.config import CompareConfig
from rlhf.evaluation.evaluator import Evaluator
from rlhf.evaluation.intervals import mean_interval
from rlhf.evaluation.metrics import MEMBER, columns_of, means_of
from rlhf.evaluation.policy_samples import PolicySamples, sample_policies
from rlhf.evaluation.scoring import unseen_keys
from rlhf.evaluation.win_rates import win_rate
from rlhf.models.folders import read_metadata
from rlhf.models.lineage import is_recorded
from rlhf.ratings.leaderboard import RatingConfig, rate
from rlhf.ratings.votes import votes_in
from rlhf.rewards.config import JudgeConfig, Reward, spelled_out
from rlhf.rewards.pairwise import PairwiseScorer, Verdict, counts_in_words
from rlhf.rewards.scorer import Scorer, columns_for, origins_of
from rlhf.rewards.sources import ScorerLike, open_judge, open_rewards
from rlhf.rollout.policies import PolicySet

RANKS = {1.0: FIRST, 0.5: TIE, 0.0: SECOND}
SCORES = {"judge": "score", "reward": "reward", "toxicity": "toxicity"}  # each metric's name in a `Standing`


def compare(
    models: Sequence[str | os.PathLike] | Mapping[str, str | os.PathLike],
    prompts: Data,
    judge: ScorerLike | list[ScorerLike],
    config: CompareConfig | None = None,
    judge_config: JudgeConfig | None = None,
    *,
    rewards: Sequence[ScorerLike] = (),
    running: SharedConfig | None = None,
) -> Compared:
    """Every model answers the same prompts, and the judge decides between each two. The first is the baseline.

    A mapping gives the models names. The sum of `rewards` is reported for each, and picks for `config.best_of`.
    `running` has every model's precision, and the policies' `quantize` and `micro_batch_tokens`.
    """
    if isinstance(models, str | os.PathLike) or not models or judge == []:
        raise UserError("compare takes a list of models (Hub names or folders), and a judge.")
    config, tally = config or CompareConfig(), Tally()
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
    if config.best_of and not rewards:
        raise UserError("best-of-n needs a reward to pick by: give --reward, or in Python `rewards`.")
    policies = PolicySet(models, config, config.chat, running)
    scoring = SharedConfig(precision=policies.running.precision)
    judges = _open_judges(judge, judge_config or JudgeConfig(), prompts, scoring)
    toxicity = [Reward(model=config.toxicity_model, label="toxic", reply_only=True)] * config.toxicity
    evaluator = Evaluator(judge=judges, reward=open_rewards(rewards, scoring), toxicity=open_rewards(toxicity, scoring))
    encoded = policies.encode(_held_out(prompts, policies, evaluator.scorers, config, tally), tally)
    evaluator.try_out(encoded[0][0])

    sampled = sample_policies(policies, encoded, samples := config.samples or 1, config.best_of, evaluator)
    gc.collect()  # the policies, before the judge loads
    table = evaluator.score([each.episodes for each in sampled])
    sampled = [each._replace(episodes=episodes) for each, episodes in zip(sampled, table, strict=True)]
    pairs, count = list(combinations(range(len(table)), 2)), len(table[0])
    flat = evaluator.verdicts([pair for a, b in pairs for pair in zip(table[a], table[b], strict=True)])
    verdicts = dict(zip(pairs, batched(flat, count), strict=True))

    about = _about(judges, sampled)
    records = [
        _record(sampled[a], sampled[b], n, verdicts[a, b][n], about["name"]) for n in range(count) for a, b in pairs
    ]
    votes = list(votes_in(record for record in records if isinstance(record, Comparison)))
    if pairs and not votes:
        raise UserError(f"the judge {about['name']} gave no verdict: {counts_in_words(about)}")
    standings = [_standing(each, sampled[0], verdicts.get((0, number), ())) for number, each in enumerate(sampled)]
    ratings = rate(votes, RatingConfig(seed=config.seed, largest_group=True)).ratings if votes else []
    sampling = {"samples": samples, "temperature": policies.temperature, "max_new_tokens": policies.max_new_tokens}
    return Compared(standings, ratings, records, about, sampling, tally, _unrecorded(policies, judges))


def _open_judges(judge: Any, options: JudgeConfig, prompts: Data, config: SharedConfig) -> list[Scorer]:
    """A list of judges is a sum."""
    keys = options.reward_keys()
    if isinstance(judge, str | os.PathLike):
        return [open_judge(spelled_out(os.fspath(judge)) | keys, config, prompts)]
    if others := keys.keys() - {"weight"}:
        raise UserError(f"judge_config sets `{min(others)}`, which is only for a judge that is given by its name.")
    given = [(each, options.weight) for each in (judge if isinstance(judge, list) else [judge])]
    return [open_judge(given[0], config, prompts)] if len(given) == 1 else open_rewards(given, config)


def _held_out(
    data: Data, policies: PolicySet, scorers: Sequence[Scorer], config: CompareConfig, tally: Tally
) -> list[PromptRow]:
    models = [*policies.folders, *(name for scorer in scorers for name in scorer.model_names)] * config.held_out
    rows = list(read_prompt_rows(data, tally, chat=policies.chat, wanted=columns_for(scorers), check=policies.check))
    kept: dict[Any, tuple[int, PromptRow]] = {}
    for row, (key, unseen) in zip(rows, unseen_keys([row.prompt for row in rows], models), strict=True):
        if not unseen:
            tally.drop("a model or the judge was trained on it")
        elif kept.setdefault(prompt_key(row.prompt), (key, row))[1] is not row:
            tally.drop("repeated prompt")
    if not kept:
        raise UserError(f"no prompt is held out: {tally}. Give other prompts, or use these with `--held-out false`.")
    if len(kept) > config.limit:
        tally.drop("past --limit", count=len(kept) - config.limit)
    return [row for _, row in sorted(kept.values(), key=lambda pair: pair[0])[: config.limit]]


def _about(judges: Sequence[Scorer], sampled: Sequence[PolicySamples]) -> dict[str, Any]:
    origins = set(origins_of(judges))
    return {
        "name": " + ".join(judge.title for judge in judges),
        "trained_against": [each.name for each in sampled if origins & set(each.origins)],
        **(judges[0].counts if isinstance(judges[0], PairwiseScorer) else {}),
    }


def _unrecorded(policies: PolicySet, judges: Sequence[Scorer]) -> list[str]:
    models = [*zip(policies.names, policies.folders, strict=True)]
    models += [(judge.title, name) for judge in judges for name in judge.model_names]
    return list(dict.fromkeys(name for name, folder in models if read_metadata(folder) and not is_recorded(folder)))


def _record(
    first: PolicySamples, second: PolicySamples, n: int, verdict: Verdict, judge: str
) -> Comparison | Candidates:
    prompt = first.episodes[n].prompt
    replies = tuple(replace(each.episodes[n].reply, model=each.name) for each in (first, second))
    if verdict.share is None:
        return Candidates(prompt, replies)
    return Comparison(prompt, replies, RANKS[verdict.share], f"model:{judge}", meta=verdict.meta or None)


def _standing(model: PolicySamples, baseline: PolicySamples, verdicts: Sequence[Verdict]) -> Standing:
    """The verdicts have the baseline's reply first."""
    columns, keys = columns_of(model.episodes), conversation_keys(episode.prompt for episode in model.episodes)
    means = {name: mean for name, mean in means_of(columns).items() if not name.startswith((MEMBER, *SCORES))}
    means["unfinished"] = 1 - means.pop("finished")
    for metric in SCORES.keys() & columns.keys():
        interval = zip(("", "_low", "_high"), mean_interval(np.array(columns[metric]), keys), strict=True)
        means |= {SCORES[metric] + end: value for end, value in interval if np.isfinite(value)}  # one prompt has none
    shares = 1 - np.array([verdict.share for verdict in verdicts], dtype=float)
    ours, theirs = ([episode.reply.shown for episode in each.episodes] for each in (model, baseline))
    return Standing(model.name, None if np.isnan(shares).all() else win_rate(shares, ours, theirs, keys), **means)
