import json

import pytest

from rlhf import CompareConfig, SFTConfig, SFTTrainer, compare
from rlhf.cli import main
from rlhf.data.encoding import Encoder
from rlhf.data.read import read_candidates, read_demonstrations
from rlhf.data.records import Demonstration
from rlhf.data.write import to_json
from rlhf.evaluation.evaluator import Evaluator
from rlhf.rewards.sources import open_rewards
from tests import tiny
from tests.conftest import FAST


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.csv").write_text("Question;Note\nred blue cat dog;x\n\nsun;y\n" + "owl " * 300 + ";z\n")
    return lambda *more: main(["sample", *map(str, more), "--prompts", "prompts.csv", "--max-new-tokens", "8"])


def test_each_model_answers_each_prompt_under_its_name(sample, model, sft, capsys):
    stage = sft().model.parent
    assert sample(model("gpt2"), stage, "--samples", "2", "--output", "both.jsonl") == 0
    assert "2 of 3 rows kept" in capsys.readouterr().err
    rows = list(read_candidates("both.jsonl"))
    assert [row.prompt for row in rows] == [tiny.user("red blue cat dog"), tiny.user("sun")]
    names = [reply.model for reply in rows[0].replies]
    assert names[0] == names[1] != names[2] == names[3] == f"{stage.parent.name}/{stage.name}"
    assert len({reply.text for row in rows for reply in row.replies}) > 5


def test_a_seed_repeats_and_no_file_is_replaced_unasked(sample, model, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert sample(model(), "--output", f"{name}.jsonl", "--seed", seed) == 0
    a, b, c = (tiny.rows_of(tmp_path / f"{name}.jsonl") for name in "abc")
    assert a == b != c
    assert len(a[0]["replies"]) == 2
    assert sample(model(), "--output", "c.jsonl") == sample(model(), "--output", "prompts.csv", "--overwrite") == 2
    assert tiny.rows_of(tmp_path / "c.jsonl") == c


def test_a_model_trained_on_raw_text_is_given_raw_text(sample, model, tmp_path):
    raw = SFTTrainer(model(), tiny.questions(20), SFTConfig(chat=False), output="raw").train()
    assert sample(raw.model, "--output", "raw.jsonl") == 0
    assert tiny.rows_of(tmp_path / "raw.jsonl")[1]["prompt"] == "sun"


def test_label_studio_tasks_carry_the_models_names(sample, model, sft, tmp_path):
    assert sample(model(), sft().model, "--to", "label-studio", "--output", "tasks.json") == 0
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    assert [len(set(task["data"]["rlhf"]["models"])) for task in tasks] == [2, 2]
    assert "Pairwise" in (tmp_path / "tasks.xml").read_text()


def test_a_reward_model_cannot_be_sampled(sample, reward, capsys):
    assert sample(reward().model, "--output", "no.jsonl") == 2
    assert "is a reward model" in capsys.readouterr().err


def test_best_of_n_writes_the_best_of_the_same_samples_and_a_student_with_another_tokenizer_learns(sft, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", tiny.questions(300))
    command = ["sample", str(sft().model), "--prompts", str(prompts), "--max-new-tokens", "12", "--temperature", "0.5"]
    command += ["--output"]
    assert main([*command, str(tmp_path / "all.jsonl"), "--samples", "16"]) == 0
    assert main([*command, str(tmp_path / "16.jsonl"), "--best-of", "16", "--reward", "tests.tiny:count_good"]) == 0
    assert main([*command, str(tmp_path / "1.jsonl"), "--best-of", "1"]) == 0
    sampled = {
        row.prompt[0]["content"]: [r.text for r in row.replies] for row in read_candidates(tmp_path / "all.jsonl")
    }
    assert all(row.reply in sampled[row.prompt[0]["content"]] for row in read_demonstrations(tmp_path / "16.jsonl"))

    student = tiny.save_model(tmp_path / "student", "gpt2", words=tiny.tokenizer(words=[*tiny.WORDS[::-1], "moss"]))
    config = SFTConfig(epochs=8, lora=None, **FAST)
    models = [
        SFTTrainer(student, tmp_path / f"{n}.jsonl", config, output=tmp_path / n).train().model for n in ("1", "16")
    ]
    found = compare(
        models, tiny.questions(300, seed=5), tiny.count_good, CompareConfig(max_new_tokens=12, temperature=0.5)
    )
    assert found.models[1].wins.low > 0.5


def test_best_of_n_prefers_text_then_a_reply_that_stops_then_the_score():
    encoder = Encoder(tiny.tokenizer(), 99)
    evaluator = Evaluator(reward=open_rewards([lambda prompts, replies: [len(reply) or 99 for reply in replies]], None))

    def best(prompt, *groups):
        """The index of the best in each group of (text, finished)."""
        episodes = [
            [tiny.episode(encoder, prompt, encoder.tokens(text) + [1] * finished, finished) for text, finished in group]
            for group in groups
        ]
        chosen = evaluator.best_of(list(zip(*episodes, strict=True)))
        return [[each.reply for each in own].index(one.reply) for own, one in zip(episodes, chosen, strict=True)]

    groups = [("aaa", False), ("a", True), ("aa", True)], [(" ", True), ("a", False), ("aa", False)]
    assert best(tiny.user("red"), *groups) == [2, 2]
    assert best("raw", groups[0]) == [0]


@pytest.mark.parametrize("prompt", ["", "red", tiny.user("red")])
def test_a_demonstration_that_was_cut_off_teaches_no_end_token(prompt):
    rows = [to_json(Demonstration(prompt, "tea", cut_off)) for cut_off in (False, True)]
    encoder = Encoder(tiny.tokenizer(), 99)
    whole, cut = (encoder.demonstration(row)[0][0].targets.tolist() for row in read_demonstrations(rows, chat=False))
    assert whole == [*cut, encoder.tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--best-of 4", "needs --reward"), ("--reward x", "--best-of N"), ("--best-of 1 --samples 3", "drop --samples")],
)
def test_best_of_n_refuses_flags_that_do_not_go_together(flags, message, sample, model, capsys):
    assert sample(model(), "--output", "x.jsonl", *flags.split()) == 2
    assert message in capsys.readouterr().err
