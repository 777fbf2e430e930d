"""Replies from several models to the same prompts, for people or a model to judge."""

import gc
from collections.abc import Sequence

from rlhf.data.read import Data, read_prompts
from rlhf.data.records import Candidates, Reply
from rlhf.data.tally import Tally
from rlhf.evaluation.answers import reply_text
from rlhf.evaluation.config import SampleConfig
from rlhf.evaluation.lineup import Lineup


def sample_candidates(models: Sequence[str], data: Data, config: SampleConfig, tally: Tally) -> list[Candidates]:
    """Every model answers every prompt that fits them all."""
    lineup, samples = Lineup(models, config, config.chat), config.samples or (2 if len(models) == 1 else 1)
    prompts, ids = lineup.fitting(list(read_prompts(data, tally, chat=lineup.chat)), tally)
    replies: list[list[Reply]] = [[] for _ in prompts]
    for number, name in enumerate(lineup.names):
        drawn = lineup.draw(number, lineup.load(number, not isinstance(prompts[0], str)), ids[number], samples, number)
        for at, each in enumerate(drawn):
            replies[at // samples].append(Reply(reply_text(prompts[at // samples], each), name))
        gc.collect()  # this model, before the next one loads
    return [Candidates(prompt, tuple(each)) for prompt, each in zip(prompts, replies, strict=True)]
