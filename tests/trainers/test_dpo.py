import math

import pytest
import torch
import transformers
from datasets import Dataset

from rlhf import DPOConfig, DPOTrainer, Split, UserError
from rlhf.data.encoding import Encoder
from rlhf.data.records import Reply
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.policy import Policy
from tests import tiny
from tests.conftest import FAST
from tests.trainers.ranks import before_step, terminate

ONE_STEP = FAST | {"lora": None, "split": Split(0, 0), "beta": 0.3, "micro_batch_tokens": 60, "guard": None}


def first_step(policy, reference, rows, folder, monkeypatch, **settings):
    """The metrics and the gradients of one step on all the rows."""
    gradients, take_step = [], Optimizer.step

    def step(self):
        gradients.extend(parameter.grad.clone() for parameter in self.parameters)
        return take_step(self)

    monkeypatch.setattr(Optimizer, "step", step)
    config = DPOConfig(batch_size=len(rows), **ONE_STEP | settings)
    DPOTrainer(policy, rows, config, reference=reference, output=folder).train()
    return tiny.rows_of(folder / "metrics.jsonl")[0], gradients


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_loss_and_gradients_match_trls_on_plain_pairs(kind, chat, tmp_path, monkeypatch):
    import trl

    # TRL also scores what a template writes after the end token, which no policy ever draws.
    words = tiny.tokenizer(tiny.CHATML.replace("<end>\n", "<end>"))
    policy, reference = (tiny.save_model(tmp_path / str(seed), kind, words=words, seed=seed) for seed in (0, 1))

    def side(reply):
        return [{"role": "assistant", "content": reply["text"]}] if chat else f" {reply['text']}"

    rows = [
        {"prompt": row["prompt"] if chat else row["prompt"][0]["content"]}
        | dict(zip(("chosen", "rejected"), map(side, row["replies"]), strict=True))
        for row in tiny.pairs(7)
    ]
    ours, gradients = first_step(policy, reference, rows, tmp_path / "ours", monkeypatch, chat=chat)

    settings = trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    models = tiny.plain_model(policy), tiny.plain_model(reference)
    peer = trl.DPOTrainer(*models, settings, train_dataset=Dataset.from_list(rows), processing_class=words)
    loss = peer.compute_loss(peer.model.eval(), peer.data_collator(list(peer.train_dataset)))
    loss.backward()
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5) != pytest.approx(math.log(2), abs=0.01)
    torch.testing.assert_close(gradients, [each.grad for each in peer.model.parameters()], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_ties_rankings_and_split_votes_take_the_reward_models_loss(kind, model, sft, tmp_path, monkeypatch):
    def vote(prompt, ranks, **more):
        replies = [{"text": text} for text in ("tea", "owl map", "fig")[: len(ranks)]]
        return {"prompt": tiny.user(prompt), "replies": replies, "ranks": ranks, **more}

    rows = [vote("red", [1, 1]), vote("sun", [2, 3, 1]), *[vote("cat", [1, 2])] * 2, vote("cat", [2, 1], margin=0.5)]
    ours, _ = first_step(sft(kind).model, model(kind), rows, tmp_path, monkeypatch)
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(model(kind)), 99)
    policy, reference = tiny.plain_model(sft(kind).model), tiny.plain_model(model(kind))

    def cost(prompt, winner, loser, margin=0.0):
        turns = [encoder.turn(tiny.user(prompt), Reply(reply)) for reply in (winner, loser)]
        a, b = (tiny.plain_log_probs(policy, t)[0].sum() - tiny.plain_log_probs(reference, t)[0].sum() for t in turns)
        return -torch.nn.functional.logsigmoid(0.3 * (a - b) - margin).item()

    tie = (cost("red", "tea", "owl map") + cost("red", "owl map", "tea")) / 2
    ranking = (cost("sun", "fig", "tea") + cost("sun", "fig", "owl map") + cost("sun", "tea", "owl map")) / 3
    split = 2 * cost("cat", "tea", "owl map") + cost("cat", "owl map", "tea", 0.5)
    assert ours["loss"] == pytest.approx((tie + ranking + split) / 5, abs=1e-4)


@pytest.mark.parametrize(("beta", "used"), [(0.3, 0.3), (None, 5)])
def test_the_length_normalized_loss_and_gradients_match_plain_transformers(beta, used, model, tmp_path, monkeypatch):
    other, rows = tiny.save_model(tmp_path / "other", seed=1), tiny.pairs(7)
    ours, gradients = first_step(model(), other, rows, tmp_path / "dpo", monkeypatch, length_normalized=True, beta=beta)
    words, policy, reference = tiny.tokenizer(), tiny.plain_model(model()), tiny.plain_model(other)

    def log_ratio_per_token(prompt, reply):
        """transformers' own loss is the mean over the labelled tokens."""
        start = words.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        end = words.encode(reply["text"] + "<end>", add_special_tokens=False)
        inputs = {"input_ids": torch.tensor([start + end]), "labels": torch.tensor([[-100] * len(start) + end])}
        return reference(**inputs).loss - policy(**inputs).loss

    ratios = torch.stack([log_ratio_per_token(row["prompt"], reply) for row in rows for reply in row["replies"]])
    loss = -torch.nn.functional.logsigmoid(used * (ratios[0::2] - ratios[1::2])).mean()
    loss.backward()
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5) != pytest.approx(math.log(2), abs=1e-3)
    torch.testing.assert_close(gradients, [each.grad for each in policy.parameters()], atol=1e-5, rtol=1e-3)


def test_the_reference_reads_each_reply_once_over_epochs_and_an_interruption(sft, tmp_path, monkeypatch):
    start, read, log_probs = sft().model, [], Policy.log_probs

    def counted(self, sequences, *arguments, **options):
        read.extend(sequence.ids.tobytes() for sequence in sequences if not self.trains)
        return log_probs(self, sequences, *arguments, **options)

    monkeypatch.setattr(Policy, "log_probs", counted)
    config = DPOConfig(epochs=3, batch_size=8, split=Split(0, 0), guard=None, **FAST)
    with before_step(2, terminate), pytest.raises(SystemExit):
        DPOTrainer(start, tiny.pairs(20), config, output=tmp_path).train()
    assert len(read) == 32
    DPOTrainer(start, tiny.pairs(20), config, output=tmp_path).train()
    assert len(read) == len(set(read)) == 40
    assert tiny.rows_of(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_policy_learns_the_preference_and_the_judge_sees_it(kind, sft, tmp_path):
    def taste(prompts, replies):
        return [reply.count("good") - reply.count("bad") for reply in replies]

    config = DPOConfig(**FAST | {"learning_rate": 2e-3}, max_new_tokens=16, split=Split(0, 0.3))
    result = DPOTrainer(sft(kind).model, tiny.pairs(400, noise=0.05), config, judge=taste, output=tmp_path).train()
    assert result.accuracy > 0.85 and result.verdict == "better" and result.kl > 0
    assert f"By the judge, on {result.prompts} held-out prompts, the policy is better than" in result.findings()[0]


def test_a_policy_that_falls_apart_is_called_unhealthy_without_a_judge(sft, tmp_path):
    config = DPOConfig(
        **FAST | {"lora": None, "guard": None}, epochs=3, beta=0.001, max_new_tokens=24, split=Split(0, 0.3)
    )
    result = DPOTrainer(sft().model, tiny.pairs(200), config, output=tmp_path).train()
    assert result.symptoms and "unhealthy" in result.findings()[0] and result.verdict == "unclear"


def test_long_replies_share_one_shortened_prompt_and_get_no_end_token_once_cut():
    words = tiny.tokenizer()
    old = [*tiny.user("map " * 30), {"role": "assistant", "content": "sun"}]
    (short, long), shortened = Encoder(words, 40).alternatives(
        [*old, *tiny.user("red")], [Reply("tea"), Reply("owl " * 60)]
    )
    prompt = Encoder(words, 40).prompt_ids(tiny.user("red"))
    assert shortened and short.ids[: len(prompt)].tolist() == long.ids[: len(prompt)].tolist() == prompt
    assert (short.targets[-1], len(long.ids)) == (words.eos_token_id, 40) and words.eos_token_id not in long.targets


def test_a_prompt_that_fills_the_room_is_counted_and_a_judge_cannot_ask_for_columns(model, tmp_path):
    rows = [*tiny.pairs(20), tiny.pairs(1)[0] | {"prompt": tiny.user("map " * 99)}]
    trainer = DPOTrainer(model(), rows, DPOConfig(max_length=40), judge=lambda p, replies, answer: [], output=tmp_path)
    assert trainer.data.summary["dropped"] == {"the prompt alone fills max_length": 1}
    with pytest.raises(UserError, match="`answer` asks for a column"):
        trainer.train()
