import json

import pytest

from rlhf import SFTConfig, SFTTrainer
from rlhf.cli import main
from rlhf.data.read import read_candidates
from tests import tiny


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
