"""`rlhf sample`: replies from several models, either all of them to label or the best of them to imitate."""

import gc
from dataclasses import replace

from rlhf.data.messages import mask_assistant_turns
from rlhf.data.read import Data, read_prompt_rows
from rlhf.data.records import Candidates, Demonstration
from rlhf.data.tally import Tally
from rlhf.evaluation.evaluator import Evaluator, Table
from rlhf.rewards.scorer import columns_for
from rlhf.rewards.sources import open_rewards
from rlhf.rollout.policies import PolicySet


def sample_candidates(policies: PolicySet, data: Data, samples: int, tally: Tally) -> list[Candidates]:
    """Every model answers every prompt that fits them all."""
    table = _sample(policies, data, samples, Evaluator(), tally)
    return [Candidates(row[0].prompt, tuple(episode.reply for episode in row)) for row in zip(*table, strict=True)]


def sample_best(policies: PolicySet, data: Data, count: int, rewards: list, tally: Tally) -> list[Demonstration]:
    """For each prompt, the best of `count` replies from each model."""
    evaluator, best = Evaluator(reward=open_rewards(rewards, policies.running)), []
    for episode in evaluator.best_of(_sample(policies, data, count, evaluator, tally)):
        if episode.reply.shown.strip():
            best.append(Demonstration.of(mask_assistant_turns(episode.prompt), episode.reply))
        else:
            tally.drop("every reply was empty")
    return best


def _sample(policies: PolicySet, data: Data, samples: int, evaluator: Evaluator, tally: Tally) -> Table:
    """A row for each sample of each model."""
    columns = columns_for(evaluator.scorers)
    rows = read_prompt_rows(data, tally, chat=policies.chat, wanted=columns, check=policies.check)
    prompts, table = policies.encode(list(rows), tally), []
    evaluator.try_out(prompts[0][0])
    for number, name in enumerate(policies.names):
        sampler = policies.load(number, not isinstance(prompts[0][0].prompt, str))
        episodes = policies.sample(name, sampler, prompts[number], samples, stream=number)
        named = [replace(episode, reply=replace(episode.reply, model=name)) for episode in episodes]
        table += [named[n::samples] for n in range(samples)]
        del sampler
        gc.collect()  # before the next one loads
    return table
