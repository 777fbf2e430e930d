"""Replies from several models to the same prompts: all of them to judge, or the best of them to imitate."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from rlhf.config import SharedConfig
from rlhf.data.messages import as_context
from rlhf.data.read import Data, read_prompt_rows
from rlhf.data.records import Candidates, Demonstration, PromptRow
from rlhf.data.tally import Tally
from rlhf.evaluation.best_of import best_of
from rlhf.rewards.scorer import probe, wanted_by
from rlhf.rewards.sources import RewardLike, terms_of
from rlhf.rollout.config import SampleConfig
from rlhf.rollout.policies import PolicySet
from rlhf.rollout.sampler import Drawn


def sample_candidates(
    models: Sequence[str], data: Data, config: SampleConfig, running: SharedConfig, tally: Tally
) -> list[Candidates]:
    """Every model answers every prompt that fits them all."""
    policies, samples = (
        PolicySet(models, config, config.chat, running),
        config.samples or (2 if len(models) == 1 else 1),
    )
    rows, ids = policies.fitting(list(read_prompt_rows(data, tally, chat=policies.chat, check=policies.check)), tally)
    names = [name for name in policies.names for _ in range(samples)]
    return [
        Candidates(
            row.prompt, tuple(replace(each.reply(row.prompt), model=n) for each, n in zip(own, names, strict=True))
        )
        for row, own in zip(rows, _drawn(policies, rows, ids, samples), strict=True)
    ]


def sample_best(
    models: Sequence[str],
    data: Data,
    count: int,
    rewards: Sequence[RewardLike],
    config: SampleConfig,
    running: SharedConfig,
    tally: Tally,
) -> list[Demonstration]:
    """For each prompt, the best of `count` replies from each model."""
    policies, terms = PolicySet(models, config, config.chat, running), terms_of(rewards, running)
    rows, ids = policies.fitting(
        list(read_prompt_rows(data, tally, chat=policies.chat, wanted=wanted_by(terms), check=policies.check)), tally
    )
    probe(terms, rows[0].prompt, rows[0].columns)
    drawn, best = _drawn(policies, rows, ids, count), []
    for row, own, n in zip(rows, drawn, best_of(rows, drawn, terms), strict=True):
        if (reply := own[n].reply(row.prompt)).shown.strip():
            best.append(Demonstration.of(as_context(row.prompt), reply, cut_off=not own[n].finished))
        else:
            tally.drop("every reply was empty")
    return best


def _drawn(
    policies: PolicySet, rows: Sequence[PromptRow], ids: Sequence[Sequence[list[int]]], samples: int
) -> list[list[Drawn]]:
    """Each prompt's replies, model after model."""
    drawn: list[list[Drawn]] = [[] for _ in rows]
    for number in range(len(policies.names)):
        policy = policies.load(number, not isinstance(rows[0].prompt, str))
        for at, each in enumerate(policies.draw(number, policy, ids[number], samples, number)):
            drawn[at // samples].append(each)
        del policy
        gc.collect()  # before the next one loads
    return drawn
