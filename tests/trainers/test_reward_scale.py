"""PPO's defaults do not depend on a reward's units, on the token limit, or much on the learning rate."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from rlhf import KL, Guard, PPOConfig, PPOTrainer
from rlhf.objectives.advantages import ESTIMATORS
from rlhf.rewards.sources.model import ModelScorer
from tests import tiny
from tests.trainers.test_ppo import PROMPTS, flat, trainer
from tests.trainers.test_runs import assert_same_weights, metrics


def rescaled(folder, copy, factor, shift):
    """A copy of a reward model, whose scores are `factor * score + shift`."""
    notes = json.loads((shutil.copytree(folder, copy) / "rlhf.json").read_text())
    notes["calibration"]["temperature"] /= factor
    notes["calibration"]["offset"] -= shift * notes["calibration"]["temperature"]
    (copy / "rlhf.json").write_text(json.dumps(notes))
    return copy


@pytest.mark.parametrize(
    "settings",
    [
        {"critic": "head"},
        {"critic": "separate", "unfinished_penalty": 1},
        {"critic": "none"},
        {"samples_per_prompt": 1},
    ],
    ids=["head", "separate", "none", "one sample"],
)
def test_a_rewards_units_and_offset_change_nothing(settings, sft, reward, tmp_path):
    def train(name, factor, shift):
        scorer = rescaled(reward().model, tmp_path / f"{name} reward", factor, shift)
        sizes = {"iterations": 3, "learning_rate": 3e-3, "kl_per_iteration": 0.3, "guard": Guard(replies=8)}
        sizes |= {"eval_size": 4, "eval_max_new_tokens": 4}
        return trainer(sft().model, [scorer], tmp_path / name, **sizes | settings).train()

    plain = train("plain", 1, 0)
    assert plain.guard["kept"] and not tiny.same_weights(plain.model, sft().model, 1e-4)
    for name, factor, shift in (("times", 100, 0), ("plus", 1, 100)):
        result = train(name, factor, shift)
        assert (result.guard, result.win_rate) == (plain.guard, plain.win_rate)
        for ours, theirs in zip(metrics(tmp_path / name), metrics(tmp_path / "plain"), strict=True):
            ours |= {key: (ours[key] - shift) / factor for key in ("reward", "reward/model")}
            ours["reward_scale"] /= factor
            assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-4)
        choices = [[row["kept"] for row in tiny.rows_of(tmp_path / run / "checks.jsonl")] for run in (name, "plain")]
        assert choices[0] == choices[1]
        assert_same_weights(result.model, plain.model)


def scales(model, scores, **settings):
    """The reward's scale at each iteration, for rollouts of four replies with these scores."""
    rows = iter(scores)
    ppo = trainer(model, [lambda prompts, replies: next(rows)], **{"prompts_per_iteration": 2} | settings)
    return [ppo.update(ppo.rollout())["reward_scale"] for _ in scores]


def test_the_scale_is_the_spread_within_prompts_and_is_fixed_after_four_rollouts(sft):
    scores = [[0, 2, 50, 52], [0, 4, 9, 13], [1, 1, 0, 2], [0, 6, 0, 0], [0, 900, 0, 900]]
    variances = [4 / 2, 20 / 4, 22 / 6, 40 / 8, 40 / 8]  # two replies that differ by d add d * d / 2, and one degree
    assert np.square(scales(sft().model, scores)) == pytest.approx(variances)
    assert scales(sft().model, scores[:2], normalize_rewards=False) == [1, 1]


def test_with_one_sample_per_prompt_the_scale_is_the_spread_over_prompts(sft):
    found = scales(sft().model, [[1, 2, 3, 10]], prompts_per_iteration=4, samples_per_prompt=1)
    assert found == pytest.approx([np.std([1, 2, 3, 10], ddof=1)])


@pytest.mark.parametrize("critic", ["head", "none"])
def test_a_reward_that_is_constant_at_first_gets_its_scale_once_it_varies(critic, sft):
    def train(factor):
        def late(prompts, replies):
            scores = tiny.letters(prompts, replies) if ppo.state["iteration"] >= 5 else [0.1] * len(replies)
            return np.multiply(scores, factor)

        settings = {"learning_rate": 1e-3, "prompts_per_iteration": 2, "samples_per_prompt": 3}
        ppo = trainer(sft().model, [late], critic=critic, **settings)
        return [ppo.update(ppo.rollout()) for _ in range(8)]

    small, large = train(1), train(100)
    assert [row["reward_scale"] for row in small[:5] + large[:5]] == [1] * 10
    for ours, theirs in zip(large[5:], small[5:], strict=True):
        assert ours["reward_scale"] == pytest.approx(100 * theirs["reward_scale"], rel=1e-4)
        for name in ("kl", "length", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-2, abs=1e-4)


@pytest.fixture
def outcomes(sft, reward, monkeypatch):
    """`outcomes(pay, *cut_off)` gives the last rollout's outcome rewards and gradient norm.

    The only reward is `pay` for being cut off. Each rollout has 16 replies to one prompt, of which the first
    `cut_off` are marked as cut off.
    """
    seen, rloo = [], ESTIMATORS["rloo"]
    monkeypatch.setitem(ESTIMATORS, "rloo", lambda batch, *others: seen.append(batch) or rloo(batch, *others))
    monkeypatch.setattr("rlhf.trainers.ppo.check_rewards", lambda *_: None)  # so that it may score raw text too
    monkeypatch.setattr(ModelScorer, "score", lambda self, responses: [0] * len(responses))

    def run(pay, *cut_off, function=False, **settings):
        sizes = {"critic": "none", "kl": KL(0), "prompts_per_iteration": 1, "samples_per_prompt": 16}
        rewards = [tiny.count_good if function else reward().model]
        ppo = trainer(sft().model, rewards, **sizes | settings)
        for count in cut_off:
            rollout, key = ppo.rollout(), ppo.rewards[0].key
            episodes = [
                replace(each, reply=replace(each.reply, cut_off=n < count), scores={key: pay * (n < count)})
                for n, each in enumerate(rollout.episodes)
            ]
            norm = ppo.update(replace(rollout, episodes=episodes))["grad_norm"]
        return seen[-1].outcome_reward.tolist(), norm

    return run


@pytest.mark.parametrize(("pay", "cut_off"), [(3, 1), (3, 8), (-3, 8)])
def test_a_reward_model_that_only_sees_the_token_limit_gives_no_push(pay, cut_off, outcomes):
    rewards, norm = outcomes(pay, cut_off)
    assert np.ptp(rewards) < 1e-5 and norm < 1e-5
    assert outcomes(pay, cut_off, unfinished_penalty=0)[1] > 0.01


def test_a_reward_model_may_count_against_a_rare_reply_that_is_cut_off(outcomes):
    rewards, _ = outcomes(-3, 1)
    assert rewards == pytest.approx([-3.75] + [0.25] * 15)  # the standard deviation is 3 / 4


@pytest.mark.parametrize("pay", [3, -3])
def test_a_functions_score_for_a_cut_off_reply_is_left_alone(pay, outcomes):
    rewards, _ = outcomes(pay, 8, function=True, normalize_rewards=False)
    assert rewards == [pay / 2] * 8 + [-pay / 2] * 8


@pytest.mark.parametrize(("cut_off", "penalty"), [((4, 12), 2), ((4, 12, 8), 1), ((4, 12, 4), 0), ((4, 2), 0)])
def test_only_a_rise_in_cut_off_replies_since_the_first_rollout_is_penalised(cut_off, penalty, outcomes):
    assert outcomes(0, *cut_off)[0] == [-penalty] * cut_off[-1] + [0] * (16 - cut_off[-1])


@pytest.mark.parametrize(("settings", "gap"), [({"unfinished_penalty": 0.5}, 2.5), ({"chat": False}, 3)])
def test_an_explicit_penalty_is_used_as_it_is_and_raw_text_has_none(settings, gap, outcomes):
    rewards, _ = outcomes(3, 4, 12, normalize_rewards=False, **settings)
    assert rewards[0] - rewards[-1] == gap


def kls(model, **settings):
    sizes = {"iterations": 100, "samples_per_prompt": 8, "critic": "none", "kl": KL(0)}
    ppo = trainer(model, [tiny.count_good], data=PROMPTS[:100], **sizes | settings)
    return np.array([ppo.update(ppo.rollout())["kl"] for _ in range(20)])


def test_the_kl_keeps_near_its_allowance_at_learning_rates_ten_times_apart(sft):
    slow, fast = (kls(sft().model, learning_rate=rate, kl_per_iteration=0.05) for rate in (1e-3, 1e-2))
    free = kls(sft().model, learning_rate=1e-2)
    allowed = 0.05 * np.arange(15, 20).mean()
    assert allowed / 2 < slow[-5:].mean() < allowed * 2 and allowed / 2 < fast[-5:].mean() < allowed * 2
    assert free[-5:].mean() > 4 * allowed


def test_an_explicit_learning_rate_turns_the_allowance_off(sft):
    def first_step(**settings):
        """Adam's first step moves a weight by the learning rate."""
        config = PPOConfig(precision="fp32", max_new_tokens=6, critic="none", **settings)
        ppo = PPOTrainer(sft().model, PROMPTS[:40], config, rewards=[tiny.letters])
        before = flat(ppo.models.policy.parameters)
        ppo.update(ppo.rollout())
        return (flat(ppo.models.policy.parameters) - before).abs().max().item()

    assert [first_step(learning_rate=1e-3), first_step(kl_per_iteration=0)] == pytest.approx([1e-3] * 2, rel=0.01)
    paced = [first_step(), first_step(learning_rate=1e-3, kl_per_iteration=0.3)]
    assert paced == pytest.approx([1e-3 / 6] * 2, rel=0.01)
