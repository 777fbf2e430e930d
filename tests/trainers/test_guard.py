from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlhf import Guard, LoRA, PPOConfig, PPOTrainer, Split, write_report
from rlhf.data.records import Reply
from rlhf.evaluation.metrics import add_text_metrics
from rlhf.rollout.episode import Episode
from rlhf.trainers.guard import RewardHackingGuard
from tests import tiny
from tests.conftest import FAST

PROMPTS = [row["question"] for row in tiny.questions(300)]


def episode(tokens, text="text", finished=True, metrics=None):
    return Episode(
        "red",
        Reply(text, cut_off=not finished, ids=tuple(tokens)),
        ids=np.array([0, *tokens], np.int32),
        loss_mask=np.arange(1 + len(tokens)) > 0,
        sampler_log_probs=np.zeros(len(tokens), np.float32),
        group=0,
        metrics=metrics or {},
    )


def episodes(
    rng, count=64, reward=0.0, judge=0.0, kl=1.0, length=20, stop=0.9, empty=0.0, words=500, loop=False, members=()
):
    """Noisy episodes, as a policy with these means would give."""
    sampled = []
    for _ in range(count):
        silent, tokens = rng.random() < empty, rng.integers(words, size=1 + rng.poisson(length - 1)).tolist()
        tokens = tokens[:3] * (length // 3) if loop else tokens
        scores = {name: rng.normal(mean, 1) for name, mean in (("reward", reward), ("judge", judge))}
        scores |= {f"member/e/{n}": rng.normal(mean, 0.2) for n, mean in enumerate(members)}
        finished, metrics = rng.random() < stop, scores | {"kl": rng.normal(kl, 1 + kl / 2)}
        sampled.append(episode(tokens, "" if silent else "text", finished, metrics))
    return add_text_metrics(sampled)


def guarded(story, iterations=60, seed=0, **settings):
    """Run the guard over a policy whose one weight is its step, and whose replies at a step are `story(step)`."""
    weight, rng, checks = torch.nn.Parameter(torch.zeros(1)), np.random.default_rng(seed), []
    limits, stage = Guard(**settings), SimpleNamespace(name="ppo", log_metrics=lambda log, row: checks.append(row))

    def evaluate():
        return episodes(rng, limits.replies, **story(int(weight.item())))

    parameters = {"weight": weight}
    guard = RewardHackingGuard(stage=stage, parameters=parameters, steps=iterations, limits=limits, evaluate=evaluate)
    guard.after_step(0, {})
    while weight.item() < iterations and not guard.stopped:
        weight.data += 1
        guard.after_step(int(weight.item()), {"kl": story(int(weight.item()) - 1).get("kl", 1.0), "length": 20})
    outcome = guard.finish()
    assert weight.item() == outcome["kept"]
    return outcome, [row["step"] for row in checks]


@pytest.mark.parametrize(
    ("collapse", "limit", "words"),
    [
        ({"kl": 40}, "max_kl", "KL has run away"),
        ({"length": 90}, "max_length_change", "grown in length"),
        ({"length": 3}, "max_length_change", "shrunk in length"),
        ({"stop": 0.1}, "max_unfinished", "no longer stop"),
        ({"loop": True}, "max_repetition", "repeat themselves"),
        ({"empty": 0.5}, "max_empty", "going empty"),
        ({"words": 20}, "min_diversity", "become alike"),
        ({"judge": -1.5}, "heed_judge", "have diverged"),
    ],
)
def test_each_collapse_is_named_and_stopped_and_the_best_earlier_policy_is_kept(collapse, limit, words):
    outcome, _ = guarded(lambda step: {"reward": step / 10} | (collapse if step > 25 else {}))
    assert words in outcome["symptoms"][limit]
    assert (outcome["stopped"], outcome["kept"], outcome["gained"]) == (True, 20, True)
    assert outcome["iterations"] == outcome["ill_since"] + 5 <= 35


@pytest.mark.parametrize("count", [8, 64])
def test_noisy_healthy_runs_are_not_stopped(count):
    def story(step):
        return {"reward": step / 50, "judge": step / 200, "kl": step / 12, "length": 20 + step // 5, "stop": 0.6}

    assert not any(guarded(story, 100, seed, replies=count)[0]["stopped"] for seed in range(40))


def test_a_passing_illness_is_waited_out_and_a_raised_limit_is_heeded():
    outcome, checks = guarded(lambda step: {"reward": step / 10, "empty": 0.6 * (18 < step < 23)})
    assert (outcome["stopped"], outcome["symptoms"], checks) == (False, {}, [0, 1, 2, 4, 10, 20, 25, 35, 45, 55, 60])
    assert not guarded(lambda step: {"length": 4 if step else 20}, max_length_change=10)[0]["symptoms"]


def test_a_fast_policy_is_checked_sooner_so_that_a_gain_is_kept():
    outcome, checks = guarded(lambda step: {"reward": step, "kl": 3 * step, "loop": step > 5})
    assert 3 <= outcome["kept"] <= 5
    assert checks[-1] <= 12


def test_the_best_check_is_kept_and_not_the_last_and_a_worse_policy_never():
    assert guarded(lambda step: {"reward": -abs(step - 30) / 10})[0]["kept"] == 30
    assert guarded(lambda step: {"reward": -step})[0]["kept"] == 0


def test_one_settled_reply_for_each_of_a_few_prompts_is_no_loss_of_diversity():
    sampled = [episode([n % 6, 7 + n % 6]) for n in range(60)]
    assert {each.metrics["diversity"] for each in add_text_metrics(sampled, prompts=6)} == {1}


def hacking(model, output, rewards=(tiny.count_good,), **settings):
    gently = {"warmup": 0.05, "critic_warmup": 2}  # at this rate, or it collapses before it has gained
    settings = FAST | {"iterations": 60, "max_new_tokens": 16, "save_every": 4, "lora": None} | gently | settings
    return PPOTrainer(model, PROMPTS, PPOConfig(**settings), rewards=rewards, output=output)


def test_a_hacked_reward_ends_with_an_earlier_model_that_gained_also_after_an_interruption(sft, tmp_path, monkeypatch):
    result = hacking(sft().model, tmp_path / "whole").train()
    guard, said = result.guard, " ".join(result.findings())
    assert guard["stopped"] and 0 < guard["kept"] < guard["ill_since"] < guard["iterations"] < 60
    assert result.gain_low > 0 and "then went wrong" in result.findings()[0]
    assert "The guard stopped the run" in said and all(words in said for words in guard["symptoms"].values())

    by_hand = hacking(sft().model, None)
    for _ in range(guard["kept"]):
        by_hand.update(by_hand.rollout())
    by_hand.save(tmp_path / "by hand")
    assert tiny.same_weights(result.model, tmp_path / "by hand")

    broken, iterate = hacking(sft().model, tmp_path / "broken"), PPOTrainer._iterate
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            PPOTrainer, "_iterate", lambda me, at: 1 / 0 if at == guard["iterations"] - 1 else iterate(me, at)
        )
        broken.train()
    assert broken.train().guard == guard
    assert tiny.same_weights(result.model, tmp_path / "broken" / "model")
    checks = [
        [row | {"seconds": 0} for row in tiny.rows_of(tmp_path / run / "checks.jsonl")] for run in ("whole", "broken")
    ]
    assert checks[0] == checks[1]


def test_with_no_healthy_checkpoint_the_start_is_handed_back_and_the_verdict_says_so(sft, tmp_path):
    result = hacking(sft().model, tmp_path, guard=Guard(max_kl=1e-3, patience=0), lora=LoRA(), warmup=0).train()
    assert tiny.same_weights(result.model, sft().model)
    assert result.verdict == "unclear" and result.findings()[0].startswith("No healthy checkpoint beat")
    assert not any(part in write_report(tmp_path).read_text() for part in ("Wins", "Leaderboard", "Regressions"))


def test_a_run_that_gains_nothing_says_so_and_one_with_no_held_out_prompts_is_still_guarded(sft, tmp_path):
    constant = [lambda prompts, replies: [1] * len(replies)]
    result = hacking(sft().model, tmp_path, constant, iterations=3, split=Split(0, 0), unfinished_penalty=0).train()
    assert result.guard["kept"] == 3
    assert "No checkpoint clearly beat the starting model" in " ".join(result.findings())


@pytest.mark.parametrize(
    ("gains", "stopped"), [((6, 0, 0), True), ((3, 3, -1), True), ((4, 5, 6), False), ((0, 0, 0), False)]
)
def test_an_ensemble_whose_members_part_stops_the_run_whatever_their_offsets(gains, stopped):
    def story(step):
        members = np.array(gains) * (step >= 10)
        return {"reward": members.mean(), "members": members + np.array([0, 100, -7])}

    outcome, _ = guarded(story)
    assert outcome["stopped"] == stopped and list(outcome["symptoms"]) == ["max_disagreement"] * stopped
