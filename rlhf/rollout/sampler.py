"""The sampler's interface, and sampling episodes through it. `samplers/` has the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rlhf.data.encoding import EncodedPrompt
from rlhf.engine.policy import LOG_PROB, Policy
from rlhf.rollout.episode import Episode

type Prompts = Sequence[list[int]]
type Seeds = Sequence[Sequence[int]]


class Stream(IntEnum):
    """Part of a prompt's seed, which keeps the random numbers of each purpose apart."""

    TRAINING, VERDICT, SAMPLES, GUARD, CHAT = range(5)


class SamplingParams(NamedTuple):
    """There is no top-k or top-p: replies must come from the very distribution that the trainer scores."""

    max_new_tokens: int
    temperature: float = 1.0
    samples: int = 1  # for each prompt
    on_token: Callable[[Tensor], None] | None = None  # is shown each step's tokens


class Completion(NamedTuple):
    ids: list[int]  # with the stop token, if it finished
    log_probs: np.ndarray
    finished: bool


class Sampler(ABC):
    """Generates from a policy's weights, or from a copy of them. On a sharded policy, use it within `unsharded`."""

    matches_trainer = False  # whether its log-probabilities can stand in for the trainer's

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def sync_weights(self) -> None:
        """Take the policy's present weights."""

    @abstractmethod
    def generate(self, prompts: Prompts, seeds: Seeds, params: SamplingParams) -> list[Completion]:
        """The samples of each prompt in turn. Each has its own random stream, seeded by (its seed, sample index)."""


def sample_episodes(
    sampler: Sampler, prompts: dict[int, EncodedPrompt], seed: Sequence[int], params: SamplingParams
) -> list[Episode]:
    """`prompts` are by their group number, which is added to the seed. Batching thus never changes a reply."""
    sampler.sync_weights()
    ids, seeds = [prompt.ids for prompt in prompts.values()], [(*seed, group) for group in prompts]
    completions = iter(sampler.generate(ids, seeds, params))
    return [
        _episode(sampler.policy, prompt, next(completions), group)
        for group, prompt in prompts.items()
        for _ in range(params.samples)
    ]


def _episode(policy: Policy, prompt: EncodedPrompt, completion: Completion, group: int) -> Episode:
    ids, log_probs, finished = completion
    text_ids, stop_id = (ids[:-1], ids[-1]) if finished else (ids, None)
    reply = policy.encoder.parser.parse(prompt.prompt, prompt.ids, text_ids, stop_id)
    decoded = policy.encoder.tokenizer.decode(ids, skip_special_tokens=True)
    return Episode(
        prompt.prompt,
        replace(reply, cut_off=not finished, ids=tuple(ids), decoded=decoded),
        prompt.columns,
        ids=np.array(prompt.ids + ids, np.int32),
        loss_mask=np.repeat([False, True], [len(prompt.ids), len(ids)]),
        sampler_log_probs=log_probs,
        group=group,
    )


def add_policy_log_probs(episodes: Sequence[Episode], sampler: Sampler, temperature: float) -> list[Episode]:
    """Compute them as the reference's are, or the sampler's rounding would count as KL. fp32 has next to none."""
    if sampler.matches_trainer:
        return [replace(episode, policy_log_probs=episode.sampler_log_probs) for episode in episodes]
    outputs = sampler.policy.log_probs_of([episode.sequence for episode in episodes], temperature)
    return [
        replace(e, policy_log_probs=out[:, LOG_PROB].cpu().numpy()) for e, out in zip(episodes, outputs, strict=True)
    ]
