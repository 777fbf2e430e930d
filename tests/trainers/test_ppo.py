import json
import math
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from rlhf import KL, PPOConfig, PPOTrainer, RewardConfig, RewardModel, RewardTrainer, Split, UserError
from rlhf.config import SharedConfig
from rlhf.data.encoding import TokenSequence
from rlhf.objectives.advantages import ESTIMATORS
from rlhf.rollout.shaping import Shaping
from rlhf.runs.results.policy import PPOResult
from tests import tiny
from tests.conftest import FAST

PROMPTS = [{"prompt": row["question"]} for row in tiny.questions(800)]
SMALL = FAST | {"prompts_per_iteration": 4, "samples_per_prompt": 2, "max_new_tokens": 10, "critic_warmup": 0}


def trainer(model, rewards=(tiny.letters,), output=None, data=PROMPTS[:40], **settings):
    return PPOTrainer(model, data, PPOConfig(**SMALL | settings), rewards=rewards, output=output)


def flat(parameters):
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


def sequences_in(rollout):
    return [episode.sequence for episode in rollout.episodes]


def iterate(ppo, times=1):
    return [ppo.update(ppo.rollout()) for _ in range(times)][-1]


@pytest.mark.parametrize("critic", ["separate", "head"])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_the_held_out_reward_rises(kind, critic, sft, reward, tmp_path):
    settings = {"iterations": 30, "samples_per_prompt": 8, "max_new_tokens": 16, "critic": critic, "temperature": 0.5}
    settings["guard"] = None  # this reward pays as much for silence
    result = trainer(sft(kind).model, [reward(kind).model], tmp_path, PROMPTS, learning_rate=3e-3, **settings).train()
    assert result.gain_low > 0
    rows = tiny.rows_of(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert {"seconds", "tokens", "loss", "reward", "kl", "length", "entropy", "explained_variance"} <= rows[0].keys()
    assert {row["step"] for row in tiny.rows_of(tmp_path / "samples.jsonl")} == set(range(1, 31))
    assert len(tiny.rows_of(tmp_path / "held_out.jsonl")) == result.prompts == result.data["test"]
    assert not tiny.same_weights(result.model, sft(kind).model, 1e-3)


def plain_loop(ppo, rollout, policy, critic, reference, steps):
    """PPO as the papers write it, a token at a time, on plain transformers models. Returns the mean losses."""
    config, sequences = ppo.config, sequences_in(rollout)

    def log_probs(model, sequence):
        return tiny.plain_log_probs(model, sequence, config.temperature)[0]

    def values(sequence):
        return critic.score(
            critic.base_model(torch.tensor(sequence.ids)[None].long())[0][0, sequence.output_positions]
        )[:, 0]

    def advantages_of(rewards, estimates):
        advantages = [0.0]
        for t in reversed(range(len(rewards))):
            delta = rewards[t] + config.gamma * estimates[t + 1] - estimates[t]
            advantages.insert(0, delta + config.gamma * config.gae_lambda * advantages[0])
        return advantages[:-1]

    seen, old = [], []
    with torch.no_grad():
        for sequence, score in zip(sequences, tiny.letters(None, rollout.replies), strict=True):
            own, estimates = log_probs(policy, sequence), [*values(sequence).tolist(), 0.0]
            rewards = (-config.kl.coefficient * (own - log_probs(reference, sequence))).tolist()
            rewards[-1] += score - ppo.state["centres"]["letters"] - (sequence.ids[-1] != 1)
            seen.append((own.tolist(), rewards, estimates))
    for at, (own, rewards, estimates) in enumerate(seen):
        baseline = np.mean(advantages_of(*seen[at ^ 1][1:]))  # of the prompt's other reply
        both = (own_advantages := advantages_of(rewards, estimates)), np.subtract(own_advantages, baseline).tolist()
        old.append(list(zip(own, estimates, *both, strict=False)))
    everything, totals = [relative for row in old for *_, relative in row], np.zeros(2)
    for step in steps:
        policy_loss = value_loss = 0
        for sequence, row in zip(sequences, old, strict=True):
            for new, value, (own, estimate, advantage, relative) in zip(
                log_probs(policy, sequence), values(sequence), row, strict=True
            ):
                white, ratio = (relative - np.mean(everything)) / np.std(everything), (new - own).exp()
                policy_loss -= min(ratio * white, ratio.clamp(1 - config.clip, 1 + config.clip) * white)
                near = estimate + (value - estimate).clamp(-config.value_clip, config.value_clip)
                value_loss += max((value - estimate - advantage) ** 2, (near - estimate - advantage) ** 2) / 2
        ((policy_loss + value_loss) / len(everything)).backward()
        totals += policy_loss.item(), value_loss.item()
        step()
    return totals / len(everything) / len(steps)


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_losses_and_gradients_match_a_plain_loop(kind, epochs, sft, model):
    settings = {"lora": None, "epochs": epochs, "gamma": 0.9, "gae_lambda": 0.8, "temperature": 0.8, "clip": 0.05}
    settings |= {"critic": "separate", "normalize_rewards": False, "unfinished_penalty": 1}
    ppo = trainer(sft(kind).model, kl=KL(0.3), value_clip=0.01, micro_batch_tokens=50, learning_rate=2e-3, **settings)
    iterate(ppo, 2)  # so that policy, reference and critic all differ
    policy, reference = tiny.plain_model(model(kind)), tiny.plain_model(sft(kind).model)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(model(kind), num_labels=1).eval()
    ours, theirs = ppo.models.optimizer.parameters, [*policy.parameters(), *critic.parameters()]
    recorded, take_step = [], ppo.models.optimizer.step

    def copy_weights(source):
        torch.nn.utils.vector_to_parameters(source, theirs)

    def record(names):
        gradients = flat(parameter.grad for parameter in ours)
        metrics = take_step(names)
        recorded.append((gradients, flat(ours)))
        return metrics

    def compare():
        gradients, weights = recorded.pop(0)
        torch.testing.assert_close(gradients, flat(parameter.grad for parameter in theirs), atol=2e-5, rtol=1e-3)
        copy_weights(weights)
        policy.zero_grad()
        critic.zero_grad()

    copy_weights(flat(ours))
    ppo.models.optimizer.step = record
    rollout = ppo.rollout()
    metrics = ppo.update(rollout)
    losses = plain_loop(ppo, rollout, policy, critic, reference, [compare] * epochs)
    assert [metrics["policy_loss"], metrics["value_loss"]] == pytest.approx(losses, abs=1e-4)
    assert (metrics["clip_fraction"] > 0) == (metrics["value_clip_fraction"] > 0) == (epochs > 1)


@pytest.mark.parametrize("temperature", [0.5, 1.5])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_before_any_change_the_kl_is_0_and_every_ratio_is_1(kind, temperature, sft, tmp_path):
    start = shutil.copytree(sft(kind).model, tmp_path / "start")
    config = json.loads((start / "adapter_config.json").read_text())
    (start / "adapter_config.json").write_text(json.dumps(config | {"lora_dropout": 0.5}))
    ppo = trainer(
        start, temperature=temperature, learning_rate=0, epochs=2, minibatches=2, activation_checkpointing=True
    )
    rollout, plain = ppo.rollout(), tiny.plain_model(start)
    metrics = ppo.update(rollout)
    assert rollout.log_ratios.abs().max() < 1e-4
    assert (metrics["approx_kl"], metrics["clip_fraction"], metrics["sampler_gap"]) == pytest.approx(
        (0, 0, 0), abs=1e-5
    )
    entropy = torch.cat([tiny.plain_log_probs(plain, sequence, temperature)[1] for sequence in sequences_in(rollout)])
    assert metrics["entropy"] == pytest.approx(entropy.mean().item(), abs=1e-4)


def test_in_bf16_old_log_probs_come_from_the_training_path(sft):
    metrics = iterate(trainer(sft().model, precision="bf16", learning_rate=0, epochs=2, clip=1e-6))
    assert (metrics["approx_kl"], metrics["clip_fraction"]) == (0, 0)
    assert 0 < metrics["sampler_gap"] < 0.05


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_the_reference_stays_the_sft_model(kind, sft):
    ppo = trainer(sft(kind).model)
    iterate(ppo, 3)
    rollout, plain = ppo.rollout(), tiny.plain_model(sft(kind).model)
    expected = torch.cat([tiny.plain_log_probs(plain, sequence, 0.7)[0] for sequence in sequences_in(rollout)])
    found = torch.cat([torch.as_tensor(episode.reference_log_probs) for episode in rollout.episodes])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert rollout.log_ratios.abs().max() > 0.05


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_four_roles_hold_one_copy_of_the_base_weights(kind, sft, reward):
    ppo = trainer(sft(kind).model, [reward(kind).model], critic="separate")
    networks = [ppo.models.policy, ppo.models.reference, ppo.models.critic.classifier, ppo.rewards[0].model.classifier]
    places = [
        {p.data_ptr() for n, p in each.core.base_model.named_parameters() if "lora" not in n} for each in networks
    ]
    assert places[0] == places[1] == places[2] == places[3]


@pytest.mark.parametrize("critic", ["separate", "head"])
def test_a_critic_starts_from_the_reward_and_warms_up_alone(critic, sft, reward):
    ppo = trainer(sft().model, [(reward().model, -2)], critic=critic, critic_warmup=2)
    rollout, model = ppo.rollout(), RewardModel(reward().model, config=SharedConfig(precision="fp32"))
    (scorer,) = ppo.rewards
    assert [episode.scores[scorer.key] for episode in rollout.episodes] == pytest.approx(
        model(rollout.prompts, rollout.replies), abs=1e-4
    )
    final = model.sequences(rollout.prompts, rollout.replies)
    states = model.classifier.map_sequences(model.classifier.hidden, final)
    at_the_end = [
        SimpleNamespace(sequence=sequence, hidden_states=each) for sequence, each in zip(final, states, strict=True)
    ]
    for scale in (1, 4):
        values = ppo.models.critic.values(at_the_end, Shaping([scorer], {scorer.key: 0}, scale, 0, 0))
        torch.testing.assert_close(values * scale, rollout.scores, atol=1e-4, rtol=0)

    policy, values = flat(ppo.models.policy.parameters), flat(ppo.models.critic.named_parameters.values())
    iterate(ppo, 2)
    assert torch.equal(policy, flat(ppo.models.policy.parameters))
    assert not torch.equal(values, flat(ppo.models.critic.named_parameters.values()))
    iterate(ppo)
    assert not torch.equal(policy, flat(ppo.models.policy.parameters))


@pytest.mark.parametrize("critic", ["separate", "head"])
def test_a_reward_model_with_another_vocabulary_and_template_scores_the_text(critic, sft, tmp_path):
    words = tiny.tokenizer("{% for m in messages %}{{ m['content'] }} / {% endfor %}", words=["zebra", "tea"])
    folder = tiny.save_model(tmp_path, "gpt2", head="SequenceClassification", words=words, num_labels=1)
    ppo, plain = (
        trainer(sft().model, [folder], critic=critic),
        transformers.GPT2ForSequenceClassification.from_pretrained(folder),
    )
    rollout = ppo.rollout()
    texts = [
        f"{prompt[0]['content']} / {reply} / " for prompt, reply in zip(rollout.prompts, rollout.replies, strict=True)
    ]
    expected = [
        plain(**words(text, add_special_tokens=False, split_special_tokens=True, return_tensors="pt")).logits.item()
        for text in texts
    ]
    assert rollout.scores.tolist() == pytest.approx(expected, abs=1e-4)
    assert math.isfinite(ppo.update(rollout)["loss"])


@pytest.mark.parametrize("critic", ["separate", "head"])
def test_adding_100_to_every_score_changes_nothing(critic, sft, reward, tmp_path):
    shifted = shutil.copytree(reward().model, tmp_path / "shifted")
    notes = json.loads((shifted / "rlhf.json").read_text())
    notes["calibration"]["offset"] -= 100 * notes["calibration"]["temperature"]
    (shifted / "rlhf.json").write_text(json.dumps(notes))
    rewards = [reward().model, tiny.letters], [shifted, lambda p, r: np.array(tiny.letters(p, r)) + 100]
    low, high = (iterate(trainer(sft().model, each, critic=critic, learning_rate=1e-3), 2) for each in rewards)
    assert high["reward"] - low["reward"] == pytest.approx(200, abs=1e-3)
    for name in ("value_loss", "grad_norm", "critic_grad_norm", "kl"):
        assert high[name] == pytest.approx(low[name], rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("critic", ["head", "none"])
def test_a_one_step_policy_reaches_the_closed_form_optimum(critic, model):
    """The optimum is the reference's distribution times exp(reward / coefficient)."""

    def has_a(prompts, replies):
        return [float("a" in reply) for reply in replies]

    settings = {"iterations": 120, "prompts_per_iteration": 1, "samples_per_prompt": 256, "max_new_tokens": 1}
    settings |= {"temperature": 1, "normalize_rewards": False, "unfinished_penalty": 1}
    ppo = trainer(
        model(),
        [has_a],
        data=["red"],
        split=Split(0, 0),
        lora=None,
        learning_rate=3e-3,
        warmup=0.05,
        kl=KL(0.5),
        critic=critic,
        **settings,
    )
    iterate(ppo, 120)
    words, ids = ppo.encoder.tokenizer, ppo.splits.train[0][1]
    every = [TokenSequence.of_completion(ids, [token]) for token in range(len(words))]
    learnt, start = (torch.cat(each.log_probs_of(every))[:, 0] for each in (ppo.models.policy, ppo.models.reference))
    rewards = torch.tensor(has_a(None, [words.decode([t], skip_special_tokens=True) for t in range(len(words))]))
    rewards -= torch.tensor([float(token != words.eos_token_id) for token in range(len(words))])  # for not stopping
    best = (start + rewards / 0.5).log_softmax(0)
    assert learnt.exp() @ (learnt - best) < 0.002
    assert start.exp() @ (start - best) > 0.3


def test_only_unfinished_replies_are_penalised_and_by_default_none_in_raw_text(sft, monkeypatch):
    seen, gae = [], ESTIMATORS["gae"]
    monkeypatch.setitem(ESTIMATORS, "gae", lambda batch, *others: seen.append(batch) or gae(batch, *others))
    for chat, given, penalty in ((True, 1, 1), (False, 2.5, 2.5), (False, None, 0)):
        settings = {"chat": chat, "unfinished_penalty": given, "samples_per_prompt": 16, "temperature": 1}
        ppo = trainer(sft().model, [lambda p, r: [3] * len(r)], **settings)
        rollout = ppo.rollout()
        assert math.isfinite(ppo.update(rollout)["loss"])
        assert 0 < rollout.finished.sum() < 64
        batch, expected = seen.pop(), [0 if finished else -penalty for finished in rollout.finished]
        assert batch.outcome_reward.tolist() == expected
        assert (batch.rewards + batch.kl_penalty).sum(1).tolist() == pytest.approx(expected, abs=1e-6)


def test_the_adaptive_coefficient_rises_above_the_target_and_falls_below_it(sft):
    tight, loose = (trainer(sft().model, kl=KL(0.05, target), learning_rate=0.03) for target in (1e-3, 100))
    assert iterate(loose, 6)["kl_coefficient"] < 0.05 < iterate(tight, 6)["kl_coefficient"]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_one_empty_reply_a_step_stays_finite_and_is_warned_of(kind, model, tmp_path, capsys):
    ppo = trainer(model(kind), output=tmp_path, iterations=2, prompts_per_iteration=1, samples_per_prompt=1)
    ppo.models.policy.stop_ids = list(range(len(ppo.encoder.tokenizer)))
    ppo.train()
    rows = tiny.rows_of(tmp_path / "metrics.jsonl")
    assert [(row["empty"], row["length"], row["skipped"]) for row in rows] == [(1, 1, 0)] * 2
    assert "replies are empty" in capsys.readouterr().err


def test_a_stale_rollout_is_refused_and_a_hand_driven_policy_can_be_saved(sft, tmp_path):
    ppo = trainer(sft().model)
    rollout = ppo.rollout()
    ppo.update(rollout)
    with pytest.raises(UserError, match="earlier policy"):
        ppo.update(rollout)
    ppo.save(tmp_path / "mine")
    expected = tiny.plain_log_probs(tiny.plain_model(tmp_path / "mine"), sequences_in(rollout)[0])[0]
    torch.testing.assert_close(
        ppo.models.policy.log_probs_of(sequences_in(rollout)[:1])[0][:, 0], expected, atol=1e-4, rtol=0
    )


def test_a_reward_model_at_chance_is_refused_unless_overridden(sft, tmp_path):
    noise = RewardTrainer(sft().model, tiny.pairs(200, noise=0.5), RewardConfig(**FAST), output=tmp_path / "rm").train()
    with pytest.raises(UserError, match=r"(?s)told from chance.*held-out pairs.*What helps.*require_useful_reward"):
        trainer(sft().model, [noise.model], tmp_path / "ppo").train()
    result = trainer(sft().model, [noise.model], tmp_path / "ppo", iterations=1, require_useful_reward=False).train()
    assert "means nothing" in "\n".join(result.findings())


def test_a_reward_model_that_only_knows_length_is_named_in_the_verdict(sft, tmp_path):
    rows = [row | {"replies": [{"text": "cat dog sun good"}, {"text": "bad"}]} for row in tiny.pairs(200)]
    length = RewardTrainer(sft().model, rows, RewardConfig(**FAST), output=tmp_path / "rm").train()
    assert (length.accuracy, length.length_baseline, length.beats_length) == (1, 1, False)
    result = trainer(sft().model, [length.model], tmp_path / "ppo", iterations=1).train()
    assert "no better than length alone" in "\n".join(result.findings())


def test_save_never_writes_an_untrained_policy_or_over_other_files(sft, tmp_path):
    first, again = (trainer(sft().model, output=tmp_path / "ppo", iterations=1) for _ in range(2))
    assert first.train() == again.train()
    for ppo, folder, message in [(again, tmp_path / "new", "no update"), (first, sft().model, "not empty")]:
        with pytest.raises(UserError, match=message):
            ppo.save(folder)


def test_a_partial_is_known_by_its_arguments_and_a_faulty_judge_fails_before_training(sft, tmp_path):
    def count(word, prompts, replies):
        return [reply.count(word) for reply in replies]

    config = PPOConfig(iterations=1, **SMALL)
    with pytest.raises(UserError, match="ZeroDivisionError"):
        PPOTrainer(
            sft().model, PROMPTS, config, rewards=[tiny.letters], judge=lambda p, r: 1 / 0, output=tmp_path
        ).train()
    trainer(sft().model, [partial(count, "good")], tmp_path, iterations=1).train()
    with pytest.raises(UserError, match="the rewards changed"):
        trainer(sft().model, [partial(count, "bad")], tmp_path, iterations=1).train()


def test_the_same_trainer_resumes_after_an_interruption(sft, tmp_path):
    calls = []

    def interrupting(prompts, replies):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return tiny.letters(prompts, replies)

    ppo = trainer(sft().model, [interrupting], tmp_path / "broken", iterations=3)
    with pytest.raises(KeyboardInterrupt):
        ppo.train()
    assert tiny.same_weights(
        ppo.train().model, trainer(sft().model, output=tmp_path / "whole", iterations=3).train().model
    )


@pytest.mark.parametrize(("after", "remarked"), [(6, True), (30, False), (90, True)])
def test_the_verdict_remarks_on_a_large_change_of_length(after, remarked):
    metrics = dict.fromkeys(["win_rate", "low", "high", "reward_before", "reward_after", "kl"], 0.8)
    metrics |= {"finished_before": 1, "finished_after": 1}
    result = PPOResult(model=None, seconds=1, data={}, prompts=9, length_before=35, length_after=after, **metrics)
    assert ("So large a change" in "\n".join(result.findings())) == remarked


@pytest.mark.parametrize("siblings", [True, False])
def test_with_the_sibling_baseline_how_easy_a_prompt_is_does_not_move_the_policy(siblings, sft, tmp_path):
    def uneven(prompts, replies):
        return np.add(tiny.letters(prompts, replies), [len(prompt[0]["content"]) for prompt in prompts])

    def gradient(reward):
        config = PPOConfig(max_new_tokens=6, precision="fp32", sibling_baseline=siblings, gae_lambda=1.0)
        ppo = PPOTrainer(sft().model, tiny.questions(40), config, rewards=[reward], output=tmp_path)
        return ppo.update(ppo.rollout())["grad_norm"]

    assert (gradient(uneven) == pytest.approx(gradient(tiny.letters), rel=1e-3)) == siblings


def test_the_head_critic_reads_a_reference_of_another_width(model, tmp_path):
    wide = tiny.save_model(tmp_path, hidden_size=64)
    ppo = PPOTrainer(model(), PROMPTS[:40], PPOConfig(**SMALL), rewards=[tiny.letters], reference=wide)
    assert iterate(ppo)["critic_grad_norm"] > 0
