"""The episodes that `compare` judges: each model's, measured under the first model."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlhf.console import working
from rlhf.data.encoding import EncodedPrompt, Encoder
from rlhf.evaluation.evaluator import Evaluator, add_reference_metrics, best_of_kl_bound
from rlhf.evaluation.metrics import add_text_metrics, with_metrics
from rlhf.rewards.scorer import origins_of
from rlhf.rollout.episode import Episode
from rlhf.rollout.policies import PolicySet
from rlhf.rollout.sampler import add_policy_log_probs


class PolicySamples(NamedTuple):
    name: str
    episodes: list[Episode]
    origins: Sequence[str]  # of the rewards that it was optimised against


def sample_policies(
    policies: PolicySet,
    prompts: Sequence[Sequence[EncodedPrompt]],
    samples: int,
    best_of: int | None,
    evaluator: Evaluator,
) -> list[PolicySamples]:
    """Each model's, with the first one's best-of-n after it. `prompts` are in each model's tokens.

    Different models sample independently. A model that is named twice gives the same replies.
    """
    first = policies.load(0, chat := not isinstance(prompts[0][0].prompt, str))
    reference, table = first.policy, []

    def measured(name: str, episodes: list[Episode], same_tokens: bool, kl: bool) -> list[Episode]:
        episodes = [_in_tokens_of(reference.encoder, prompts[0][e.group], e, same_tokens) for e in episodes]
        temperature = policies.temperature if kl and same_tokens else None
        with working(f"{name}: measuring the replies under {policies.names[0]}"):
            return add_text_metrics(add_reference_metrics(episodes, reference, temperature, loss=True))

    for number, name in enumerate(policies.names):
        sampler = policies.load(number, chat) if number else first
        episodes = policies.sample(name, sampler, prompts[number], samples, policies.first_occurrence(number))
        episodes = add_policy_log_probs(episodes, sampler, policies.temperature) if number else episodes
        del sampler
        gc.collect()
        same_tokens = policies.encoders[number].tokenizer.get_vocab() == reference.encoder.tokenizer.get_vocab()
        table.append(measured(name, episodes, same_tokens, kl=number > 0))
    names, origins = list(policies.names), [metadata.get("rewards", []) for metadata in policies.metadata]
    if best_of:
        episodes = policies.sample(names[0], first, prompts[0], samples * best_of, stream=len(table))
        # All at once, so that a reward model which must truncate a prompt does so alike for every reply.
        scored = evaluator.score([*table, *(episodes[n::best_of] for n in range(best_of))], "reward")
        table, best = scored[: len(table)], evaluator.best_of(scored[len(table) :])
        names.insert(1, f"best of {best_of}")
        origins.insert(1, [*origins[0], *origins_of(evaluator.metrics["reward"])])
        table.insert(1, [with_metrics(e, kl=best_of_kl_bound(best_of)) for e in measured(names[1], best, True, False)])
    return list(map(PolicySamples, names, table, origins))


def _in_tokens_of(encoder: Encoder, prompt: EncodedPrompt, episode: Episode, same_tokens: bool) -> Episode:
    ids = list(episode.reply.ids)
    if not same_tokens:
        *text_ids, stop_id = encoder.turn(prompt.prompt, replace(episode.reply, cut_off=False)).targets.tolist()
        ids = [*text_ids, stop_id] if episode.finished or not text_ids else text_ids
        del ids[encoder.max_length - len(prompt.ids) :]
    loss_mask = np.repeat([False, True], [len(prompt.ids), len(ids)])
    return replace(episode, ids=np.array(prompt.ids + ids, np.int32), loss_mask=loss_mask)
