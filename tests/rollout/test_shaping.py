import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rlhf.config import SharedConfig
from rlhf.data.records import Reply
from rlhf.rewards.sources import open_scorer
from rlhf.rollout.episode import Episode
from rlhf.rollout.shaping import Shaping, shape_rewards
from tests import tiny


def shaped_rewards(log_ratios, mask, scores, kl_coefficient):
    """[B, T], for finished episodes with one reward, whose baseline is 0."""
    scorer, rows = open_scorer(tiny.letters, SharedConfig()), []
    for ratios, own, score in zip(log_ratios.numpy(), mask.numpy(), scores.tolist(), strict=True):
        zeros, positions = np.zeros_like(ratios[own]), np.arange(own.sum() + 1)
        log_probs = {"sampler_log_probs": zeros, "policy_log_probs": zeros, "reference_log_probs": -ratios[own]}
        episode = Episode(
            "", Reply(""), ids=positions, loss_mask=positions > 0, group=0, scores={scorer.key: score}, **log_probs
        )
        shaping = Shaping([scorer], {scorer.key: 0.0}, 1.0, 1.0, kl_coefficient)
        rows.append(torch.as_tensor(shape_rewards(episode, shaping).rewards))
    return pad_sequence(rows, batch_first=True)


def test_the_score_lands_on_the_last_token():
    log_ratios = torch.tensor([[1.0, -2.0, torch.nan], [0.0, 0.0, 2.0]])
    rewards = shaped_rewards(log_ratios, log_ratios.isfinite(), torch.tensor([5.0, 3.0]), 0.5)
    assert rewards.tolist() == [[-0.5, 6.0, 0.0], [0.0, 0.0, 2.0]]
