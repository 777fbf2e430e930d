"""What reaches the loss is what the user meant: rewards as TRL calls them, and nothing from rounding or cutting."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import torch
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from rlhf import (
    DPOConfig,
    DPOTrainer,
    PPOConfig,
    PPOTrainer,
    RewardConfig,
    RewardModel,
    RewardTrainer,
)
from rlhf.cli import main
from rlhf.config import Split
from rlhf.data.encoding import EncodedPrompt
from rlhf.data.read import read_candidates
from rlhf.data.records import Comparison, Reply
from rlhf.data.write import to_json
from rlhf.rewards.sources.function import FunctionScorer
from rlhf.rollout.sampler import Completion, SamplingParams, sample_episodes
from tests import templates, tiny
from tests.trainers.test_ppo import sequences_in


def ppo(model, rewards, data=None, **settings):
    config = PPOConfig(**{"precision": "fp32", "max_new_tokens": 8, "require_useful_reward": False, **settings})
    return PPOTrainer(model, data or tiny.questions(40), config, rewards=rewards)


def test_the_samplers_rounding_is_not_paid_as_kl(sft):
    trainer = ppo(sft().model, [tiny.letters], precision="bf16", micro_batch_tokens=4096)
    rollout = trainer.rollout()
    assert max(abs(each.sampler_log_probs - each.reference_log_probs).max() for each in rollout.episodes) > 1e-3
    assert rollout.log_ratios.abs().max() < 1e-5 and trainer.update(rollout)["sampler_gap"] > 1e-4


@pytest.mark.parametrize("sensitive", [True, False])
def test_auto_does_not_choose_a_precision_that_the_model_cannot_bear(sensitive, tmp_path, monkeypatch):
    def sharpen(model):
        """Attention scores in the hundreds, as in the small Pythias."""
        for layer in model.gpt_neox.layers if sensitive else []:
            layer.attention.query_key_value.weight.mul_(30)
            layer.attention.dense.weight.mul_(3)
        model.get_output_embeddings().weight.mul_(10)

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    folder = tiny.save_model(tmp_path, "gpt_neox", edit=sharpen, num_hidden_layers=12)
    models = ppo(folder, [tiny.letters], precision="auto").models
    assert {models.policy.dist.dtype, models.reference.dist.dtype} == {torch.float32 if sensitive else torch.bfloat16}


def test_siblings_are_scored_against_one_shortened_prompt_and_counted(sft, tmp_path):
    short = RewardTrainer(sft().model, tiny.pairs(30), RewardConfig(max_length=40), output=tmp_path).train().model
    model, prompt = RewardModel(short), tiny.user(" ".join(tiny.WORDS * 5))
    sequences = model.sequences([prompt] * 2, ["tea", "owl " * 15])
    assert len({model.encoder.tokenizer.decode(p.ids).rpartition("assistant")[0] for p in sequences}) == 1
    trainer = ppo(sft().model, [short], [f"{n} {prompt[0]['content']}" for n in range(20)])
    assert trainer.update(trainer.rollout())["shortened"] == 1

    rows = [{"prompt": tiny.user("red"), "replies": ["owl fig " * 40 + end for end in ("good", "bad " * 90)]}]
    arguments = [str(short), str(tiny.write_rows(tmp_path / "in.jsonl", rows)), "--output", str(tmp_path / "out.jsonl")]
    assert main(["score", *arguments]) == 0 and tiny.rows_of(tmp_path / "out.jsonl")[0]["ranks"] == [1, 1]


def test_score_counts_what_it_shortens(reward, tmp_path, capsys):
    rows = [{"prompt": tiny.user("red"), "replies": ["owl fig " * 400 + end for end in ("good", "bad")]}]
    assert main(["score", str(reward().model), str(tiny.write_rows(tmp_path / "in.jsonl", rows)), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["shortened"] == 1 and len(set(found["rows"][0]["scores"])) == 1


def test_functions_written_for_trl_get_what_trl_gives(sft):
    seen = {}

    def by_name(completions, answer, **kwargs):
        seen.update(kwargs, completions=completions, answer=answer)
        kwargs["log_metric"]("x", 1.0)
        return [len(completion[0]["content"]) for completion in completions]

    async def slowly(prompts, completions, **_):
        await asyncio.sleep(0)
        return [None if at % 2 else 2.0 for at in range(len(completions))]

    def ours(prompts, completions):
        return list(map(len, completions))

    trainer = ppo(sft().model, [by_name, slowly, ours, get_soft_overlong_punishment(8, 8)])
    trainer.update(trainer.rollout())
    rollout, words = trainer.rollout(), trainer.encoder.tokenizer
    ids = [sequence.targets.tolist() for sequence in sequences_in(rollout)]
    assert (
        seen["completion_ids"] == ids and seen["prompts"] == rollout.prompts and seen["trainer_state"].global_step == 1
    )
    assert seen["completions"] == [
        [{"role": "assistant", "content": text}] for text in words.batch_decode(ids, skip_special_tokens=True)
    ]
    answers = {row["question"]: row["answer"] for row in tiny.questions(40)}
    assert seen["answer"] == [answers[prompt[0]["content"]] for prompt in rollout.prompts]
    _, slow, own, overlong = ([each.scores[scorer.key] for each in rollout.episodes] for scorer in trainer.rewards)
    assert (
        slow == [2, 0] * 16 and own == list(map(len, rollout.replies)) and overlong == [-len(each) / 8 for each in ids]
    )


def test_trls_format_reward_sees_the_thought():
    encoder, prompt = templates.encoder("qwen3"), tiny.user("sum")
    texts = ["<think>\nHmm.\n</think>\n\nFour.<|im_end|>", "Four.<|im_end|>"]
    completions = [Completion(encoder.tokens(text), None, True) for text in texts]
    sampler = SimpleNamespace(
        policy=SimpleNamespace(encoder=encoder), sync_weights=lambda: None, generate=lambda *_: completions
    )
    prompts = {0: EncodedPrompt(prompt, encoder.prompt_ids(prompt), {})}
    episodes = sample_episodes(sampler, prompts, [0], SamplingParams(max_new_tokens=99, samples=2))
    assert FunctionScorer(think_format_reward)(episodes).tolist() == [1, 0]


@pytest.mark.parametrize("chat", [True, False])
def test_a_cut_off_reply_gets_no_end_token_from_sample_to_vote_to_loss(chat, sft, tmp_path):
    prompts, samples = tiny.write_rows(tmp_path / "q.jsonl", tiny.questions(30)), tmp_path / "samples.jsonl"
    arguments = [sft().model, "--prompts", prompts, "--output", samples, "--max-new-tokens", 5, "--chat", chat]
    assert main(["sample", *map(str, arguments)]) == 0
    votes = [Comparison(row.prompt, row.replies, (1, 2)) for row in read_candidates(samples)]
    path = tiny.write_rows(tmp_path / "votes.jsonl", map(to_json, votes))
    trainer = DPOTrainer(sft().model, path, DPOConfig(split=Split(0, 0), chat=chat), output=tmp_path / "dpo")
    cut = {(str(vote.prompt), reply.text): reply.cut_off for vote in votes for reply in vote.replies}
    assert set(cut.values()) == {True, False} or not chat
    for group in trainer.splits.train:
        for reply, sequence in zip(group.replies, group.sequences, strict=True):
            assert (sequence.targets[-1] != 1) == (cut[str(group.prompt), reply.text] and bool(reply.text))


def test_a_cut_off_reply_closes_nothing():
    def taught(name, reply):
        return (encoder := templates.encoder(name)).tokenizer.decode(encoder.turn(tiny.user("sum"), reply).targets)

    assert taught("phi3", Reply("It is", cut_off=True)) == "It is"
    assert taught("qwen3_5_think", Reply("", reasoning="Two and", cut_off=True)) == "Two and"


def test_a_vote_against_silence_teaches_the_reward_model(sft, tmp_path):
    votes = [{"prompt": row["question"], "chosen": row["answer"], "rejected": ""} for row in tiny.questions(100)]
    model = RewardModel(
        RewardTrainer(sft().model, votes, RewardConfig(learning_rate=1e-2), output=tmp_path).train().model
    )
    assert model.win_probability("sun tea 999", "owl fig", "") > 0.75


def test_the_default_reply_limit_follows_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=1024)
    rows = [{"question": f"red {n}", "answer": "owl " * (160 + n)} for n in range(20)]
    tiny.write_rows(tmp_path / "qa.jsonl", rows)
    (tmp_path / "r.yaml").write_text(f"""
{{model: {base}, output: run, sft: {{data: qa.jsonl}},
 ppo: {{iterations: 1, prompts_per_iteration: 1, guard: null, rewards: [{{function: "tests.tiny:letters"}}]}}}}""")
    assert main(["run", "r.yaml"]) == main(["ppo", "r.yaml"]) == 0
    limit = json.loads((tmp_path / "run/ppo/settings.json").read_text())["config"]["max_new_tokens"]
    assert 1.25 * 180 < limit < 2 * 180
    assert PPOTrainer("run/sft", rows, rewards=[tiny.letters]).config.max_new_tokens == limit
    assert PPOTrainer(base, rows, rewards=[tiny.letters]).config.max_new_tokens == 128


def test_messages_stop_at_the_templates_end_token_under_chat_false(tmp_path):
    folder = tiny.save_model(tmp_path, words=templates.tokenizer("qwen2_5"))
    trainer = ppo(folder, [tiny.letters], tiny.pairs(20), chat=False)
    assert trainer.encoder.tokenizer.convert_tokens_to_ids("<|im_end|>") in trainer.models.policy.stop_ids
