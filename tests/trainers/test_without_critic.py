"""RLOO and GRPO, rewards that read a row's columns, and the pretraining mix."""

from functools import partial

import pytest
import torch

from rlhf import KL, PPOConfig, PPOTrainer, Split, UserError, compare
from rlhf.engine.policy import Policy
from rlhf.trainers import preparation
from tests import tiny
from tests.conftest import FAST
from tests.trainers.test_ppo import flat, iterate, sequences_in
from tests.trainers.test_runs import assert_same_updates

SMALL = FAST | {"critic": "none", "prompts_per_iteration": 3, "samples_per_prompt": 3, "max_new_tokens": 8}
TEXTS = [{"text": f"{n} " + "sun rain fig " * (1 + n % 4)} for n in range(60)]
QUIZ = [{"question": f"{word} {n}", "Right Answer": word, "level": n} for n, word in enumerate(["tea", "owl"] * 400)]


def says_it(prompts, replies, right_answer):
    return [float(answer in reply) for reply, answer in zip(replies, right_answer, strict=True)]


@pytest.mark.parametrize("estimator", ["rloo", "grpo"])
def test_gradients_match_reinforce_plus_the_language_modelling_loss(estimator, sft, model):
    settings = {"lora": None, "temperature": 0.8, "micro_batch_tokens": 50, "pretrain_batch_size": 5}
    settings |= {"normalize_rewards": False, "unfinished_penalty": 1}
    config = PPOConfig(estimator=estimator, kl=KL(0.3), pretrain_weight=0.7, **SMALL | settings)
    ppo = PPOTrainer(sft().model, tiny.questions(40), config, rewards=[tiny.letters], pretrain_data=TEXTS)
    iterate(ppo, 2)
    policy, reference, gradients = tiny.plain_model(model()), tiny.plain_model(sft().model), []
    torch.nn.utils.vector_to_parameters(flat(ppo.models.optimizer.parameters), policy.parameters())
    ppo.models.optimizer.step = lambda _: gradients.append(flat(p.grad for p in ppo.models.optimizer.parameters)) or {}
    metrics = ppo.update(rollout := ppo.rollout())

    ours, theirs = (
        torch.stack([tiny.plain_log_probs(each, sequence, 0.8)[0].sum() for sequence in sequences_in(rollout)]).view(
            3, 3
        )
        for each in (policy, reference)
    )
    scores = (torch.tensor(tiny.letters(None, rollout.replies)) - (~rollout.finished).float()).view(3, 3)
    costs = 0.3 * (ours - theirs).detach()

    def less_others(values):
        return values - (values.roll(1, 1) + values.roll(2, 1)) / 2

    normalised = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
    advantages = (less_others(scores) if estimator == "rloo" else normalised) - less_others(costs)
    pretrain_loss = -torch.cat([tiny.plain_log_probs(policy, each.sequences[0])[0] for each in ppo.mix.batch(2)]).mean()
    tokens = sum(len(sequence.targets) for sequence in sequences_in(rollout))
    (-(advantages * ours).sum() / tokens + 0.7 * pretrain_loss).backward()
    torch.testing.assert_close(gradients[0], flat(each.grad for each in policy.parameters()), atol=2e-5, rtol=1e-3)
    assert metrics["pretrain_loss"] == pytest.approx(pretrain_loss.item(), abs=1e-4) and "value_loss" not in metrics


@pytest.mark.parametrize("estimator", ["rloo", "grpo"])
def test_a_reward_that_reads_each_rows_answer_is_learnt(estimator, sft, tmp_path):
    sizes = {
        "iterations": 40,
        "learning_rate": 3e-3,
        "temperature": 0.7,
        "prompts_per_iteration": 4,
        "samples_per_prompt": 8,
        "guard": None,
    }
    config = PPOConfig(estimator=estimator, unfinished_penalty=0, split=Split(0, 0.2), **SMALL | sizes)
    result = PPOTrainer(sft().model, QUIZ, config, rewards=[says_it], judge=says_it, output=tmp_path).train()
    assert result.gain_low > 0 and result.judge_win_rate == result.win_rate
    for row in tiny.rows_of(tmp_path / "held_out.jsonl"):
        assert row["after"]["reward"] == (row["prompt"][0]["content"].split()[0] in row["after"]["reply"])
    scores = [each.score for each in compare([sft().model, result.model], QUIZ, says_it).models]
    assert 0 <= min(scores) < max(scores) <= 1


@pytest.mark.parametrize("cached", [False, True])
def test_each_kind_of_parameter_gets_its_own_rows_columns_or_keeps_its_default(cached, model, tmp_path, monkeypatch):
    seen = []

    def everything(prompts, replies, level=None, absent=None, limit=3, *, weight, **others):
        seen.append((prompts, level, absent, limit, weight, others))
        return [0] * len(replies)

    def wrapped(*arguments, **keywords):
        return tiny.letters(*arguments, **keywords)

    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(preparation, "LARGE_ROWS", 1 if cached else 10**6)
    rows = [row | {"limit": 9, "weight": 9} for row in QUIZ[:20]]
    PPOTrainer(model(), rows, PPOConfig(**SMALL), rewards=[partial(everything, weight=None), wrapped]).rollout()
    ((prompts, level, absent, limit, weight, others),) = seen
    assert [prompt[0]["content"] for prompt in prompts] == [
        f"{a} {n}" for a, n in zip(others.pop("Right Answer"), level, strict=True)
    ]
    assert (absent, limit, weight, others) == (None, 3, None, {})


def test_a_missing_column_is_named_and_a_changed_one_is_another_run(model, tmp_path):
    def trainer(rows):
        return PPOTrainer(
            model(), rows, PPOConfig(iterations=1, guard=None, **SMALL), rewards=[says_it], output=tmp_path
        )

    with pytest.raises(UserError, match=r"`right_answer` asks .* 'question', 'answer'"):
        trainer(tiny.questions(9))
    with pytest.raises(UserError, match="`right_answer` asks"):
        compare([model(), model("gpt2")], ["red"], says_it)
    trainer(QUIZ[:20]).train()
    trainer([row | {"level": 0} for row in QUIZ[:20]]).train()
    with pytest.raises(UserError, match="the columns changed"):
        trainer([row | {"Right Answer": "fig"} for row in QUIZ[:20]]).train()


def mixed(start, output, **settings):
    config = PPOConfig(**SMALL | {"iterations": 12, "guard": None, "kl": KL(0), "split": Split(0, 0.3)} | settings)
    return PPOTrainer(start, tiny.questions(40), config, rewards=[tiny.count_good], pretrain_data=TEXTS, output=output)


def test_the_mix_lowers_held_out_perplexity_and_a_weight_of_0_only_measures_it(sft, tmp_path):
    measured, helped = (mixed(sft().model, tmp_path / str(weight), pretrain_weight=weight).train() for weight in (0, 1))
    assert measured.pretrain_perplexity_before == helped.pretrain_perplexity_before
    assert helped.pretrain_perplexity_after < measured.pretrain_perplexity_after / 2
    config = mixed(sft().model, None).config
    plain = PPOTrainer(
        sft().model, tiny.questions(40), config, rewards=[tiny.count_good], output=tmp_path / "none"
    ).train()
    assert tiny.same_weights(plain.model, measured.model)


def test_running_out_of_memory_in_the_mix_loses_no_gradient_of_the_rollout(sft, tmp_path, monkeypatch):
    mixed(sft().model, tmp_path / "whole", iterations=2).train()
    log_probs, failed = Policy.log_probs, []

    def once(self, sequences, *temperature, **options):
        if torch.is_grad_enabled() and not temperature and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError
        return log_probs(self, sequences, *temperature, **options)

    monkeypatch.setattr(Policy, "log_probs", once)
    mixed(sft().model, tmp_path / "retried", iterations=2).train()
    assert failed
    assert_same_updates(tmp_path / "whole", tmp_path / "retried")


def test_the_mix_leaves_out_the_prompts_that_the_policy_is_judged_on(model):
    rows = tiny.questions(40)
    ppo = PPOTrainer(model(), rows, PPOConfig(**SMALL), rewards=[tiny.letters], eval_data=rows[:9], pretrain_data=rows)
    assert ppo.mix.data.summary["dropped"] == {"its prompt is in eval_data": 9}
