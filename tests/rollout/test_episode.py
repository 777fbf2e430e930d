"""Episodes with turns that are not the policy's, groups of any size, and a sampler that is not ours."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlhf import KL, PPOConfig, PPOTrainer
from rlhf.config import SharedConfig
from rlhf.data.records import Reply
from rlhf.rewards.sources import open_rewards
from rlhf.rollout.episode import Episode
from rlhf.rollout.sampler import Completion, Sampler
from rlhf.rollout.shaping import Shaping, shape_rewards
from tests import tiny

SMALL = {"precision": "fp32", "prompts_per_iteration": 2, "samples_per_prompt": 3, "max_new_tokens": 8}


def test_shaped_rewards_match_values_worked_by_hand():
    first, second = open_rewards([(tiny.letters, 2), (tiny.count_good, -0.5)], SharedConfig())
    episode = Episode(
        "",
        Reply("", cut_off=True),
        ids=np.arange(5),
        loss_mask=np.array([0, 0, 1, 1, 1], bool),
        sampler_log_probs=np.zeros(3),
        group=0,
        scores={first.key: 3.0, second.key: 4.0},
        policy_log_probs=np.float32([-1, -2, -3]),
        reference_log_probs=np.float32([-2, -2, -1]),
    )
    shaping = Shaping([first, second], {first.key: 1.0, second.key: 2.0}, 1.0, 0.25, 0.1)
    shaped = shape_rewards(episode, shaping)
    assert shaped.outcome_reward == 2.75  # 2 * (3 - 1) - 0.5 * (4 - 2) - 0.25
    assert shaped.rewards.tolist() == pytest.approx([-0.1, 0, 2.95])
    scaled = shape_rewards(episode, shaping._replace(scale=4.0))  # which leaves both penalties as they are
    assert scaled.rewards.tolist() == pytest.approx([-0.1, 0, 0.7])


def test_tool_tokens_get_no_loss_and_groups_may_differ_in_size(sft):
    """Against REINFORCE with a leave-one-out baseline, on plain transformers."""
    plain = {"temperature": 1, "normalize_rewards": False, "unfinished_penalty": 0, "max_grad_norm": 1e9}
    config = PPOConfig(lora=None, critic="none", kl=KL(0), **SMALL | plain)
    ppo = PPOTrainer(sft().model, tiny.questions(40), config, rewards=[tiny.letters])
    rollout, episodes = ppo.rollout(), []
    for episode in rollout.episodes[1:]:  # groups of two and three
        cut = episode.loss_mask.argmax() + 1
        episodes.append(
            replace(
                episode, ids=np.insert(episode.ids, cut, [9, 8]), loss_mask=np.insert(episode.loss_mask, cut, [0, 0])
            )
        )
    metrics = ppo.update(replace(rollout, episodes=episodes))

    model, loss = tiny.plain_model(sft().model).merge_and_unload().requires_grad_(), 0
    scores = tiny.letters(None, [episode.reply.text for episode in episodes])
    for n, episode in enumerate(episodes):
        others = [scores[m] for m, other in enumerate(episodes) if other.group == episode.group and m != n]
        ids = torch.tensor(episode.ids).long()
        log_probs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
        loss -= (scores[n] - np.mean(others)) * log_probs[episode.loss_mask[1:]].sum()
    (loss / sum(episode.loss_mask.sum() for episode in episodes)).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(expected, rel=1e-3)


class CopyingSampler(Sampler):
    """As an inference server would be: plain transformers on a copy of the weights."""

    def __init__(self, policy, folder):
        super().__init__(policy)
        self.copy = tiny.plain_model(folder)

    def sync_weights(self):
        self.copy.load_state_dict(self.policy.core.state_dict())

    def generate(self, prompts, seeds, params):
        return [self.complete(prompt, params) for prompt in prompts for _ in range(params.samples)]

    @torch.no_grad()
    def complete(self, prompt, params):
        ids, log_probs = [], []
        while len(ids) < params.max_new_tokens and not set(ids) & set(self.policy.stop_ids):
            distribution = self.copy(torch.tensor([prompt + ids])).logits[0, -1].div(params.temperature).log_softmax(0)
            ids.append(distribution.exp().multinomial(1).item())
            log_probs.append(distribution[ids[-1]].item())
        return Completion(ids, np.float32(log_probs), ids[-1] in self.policy.stop_ids)


def test_another_sampler_follows_the_policy_as_it_trains(model):
    config = PPOConfig(lora=None, learning_rate=1e-2, **SMALL)
    ppo = PPOTrainer(model(), tiny.questions(40), config, rewards=[tiny.letters])
    ppo.models = replace(ppo.models, sampler=CopyingSampler(ppo.models.policy, model()))
    metrics = [ppo.update(ppo.rollout()) for _ in range(3)][-1]
    assert metrics["kl"] > 0.1 and metrics["sampler_gap"] < 1e-4
