"""Expected gradients by enumeration, on a policy that at each of three positions continues or stops."""

from itertools import product

import pytest
import torch

from rlhf import PPOConfig
from rlhf.objectives.advantages import estimator_for
from tests.objectives.test_advantages import episode_batch

REPLIES = [[1], [0, 1], [0, 0, 1], [0, 0, 0]]  # 1 stops; the last runs to the limit
SCORES = torch.tensor([0.3, 1.0, -0.5, 2.0], dtype=torch.float64)
MASKS = torch.tensor([[at < len(reply) for at in range(3)] for reply in REPLIES])
LOGITS = torch.tensor([-0.4, 0.2, 0.9], dtype=torch.float64, requires_grad=True)
STOPS = torch.tensor([reply + [0] * (3 - len(reply)) for reply in REPLIES])
LOG_PROBS = torch.nn.functional.logsigmoid((2 * STOPS - 1) * LOGITS) * MASKS
CHANCES = LOG_PROBS.sum(1).exp()
(TRUE_GRADIENT,) = torch.autograd.grad(CHANCES @ SCORES, LOGITS, retain_graph=True)
EXACT = torch.stack([CHANCES[at:] @ SCORES[at:] / CHANCES[at:].sum() for at in range(3)]).detach()
CRITICS = {
    "exact": EXACT,
    "wrong at the start": EXACT * torch.tensor([0, 1, 1]),
    "offset": EXACT - 3,
    "zero": 0 * EXACT,
}


def expected_gradient(values, **settings):
    """Over every group of three replies. The batch is so large that whitening is a fixed shift and scale."""
    config, loss = PPOConfig(samples_per_prompt=3, **settings), 0
    for group in map(list, product(range(4), repeat=3)):
        mask, zeros = MASKS[group], torch.zeros(3, 3, dtype=torch.float64)
        batch = episode_batch(SCORES[group], zeros, values * mask, mask)
        advantages = estimator_for(config)(batch, config, lambda _: torch.tensor([1.0, 0.5, 1.25]))
        loss = loss + CHANCES[group].prod().detach() * (advantages * LOG_PROBS[group]).sum() / 3
    return torch.autograd.grad(loss, LOGITS, retain_graph=True)[0]


@pytest.mark.parametrize("gae_lambda", [0.0, 0.5, 0.95, 1.0])
@pytest.mark.parametrize("critic", CRITICS)
def test_the_sibling_baseline_leaves_the_expected_gradient_as_it_is(critic, gae_lambda):
    with_it, without = (
        expected_gradient(CRITICS[critic], gae_lambda=gae_lambda, sibling_baseline=on) for on in (True, False)
    )
    torch.testing.assert_close(with_it, without, atol=1e-6, rtol=0)
    if gae_lambda == 1 or critic in ("exact", "wrong at the start"):
        torch.testing.assert_close(with_it, TRUE_GRADIENT, atol=1e-6, rtol=0)


def test_leave_one_out_is_unbiased():
    torch.testing.assert_close(expected_gradient(0 * EXACT, critic="none"), TRUE_GRADIENT, atol=1e-6, rtol=0)
