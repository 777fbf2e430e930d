"""Held out means held out: whatever a conversation opens with, and wherever a model has been."""

import json
import shutil

import pytest

from rlhf import CompareConfig, PPOConfig, PPOTrainer, SFTConfig, SFTTrainer, UserError, compare, export
from rlhf.cli import main
from rlhf.config import Split
from rlhf.data.records import Comparison, Reply
from rlhf.data.splits import conversation_keys
from rlhf.ratings.votes import VoteTable, votes_in
from tests import tiny
from tests.tiny import user


def chat(*turns):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


@pytest.mark.parametrize("opening", ["Hi", "Bonjour", "Hello, I need some help with my account today, please."])
@pytest.mark.parametrize("share", [1, 0.85, 0.1])
def test_conversations_that_open_alike_are_split_apart_and_each_stays_together(opening, share, model):
    rows = []
    for n in range(400):
        turns = [opening, "Yes?"] * (n < 400 * share) + [f"red {n}", "cat", f"blue {n}", "dog"]
        rows += [{"messages": chat(*turns[:-2])}, {"messages": chat(*turns)}]
    trainer, places = SFTTrainer(model(), rows), []
    for split in (trainer.splits.train, trainer.splits.validation, trainer.splits.test):
        texts = (trainer.encoder.tokenizer.decode(example.sequences[-1].ids) for example in split)
        places.append({text.partition("red ")[2].partition("<")[0] for text in texts})
    assert sum(map(len, places)) == 400
    assert [len(each) / 400 for each in places] == pytest.approx([0.8, 0.1, 0.1], abs=0.06)


def test_a_question_with_a_few_follow_ups_is_one_conversation():
    prompts = [chat(f"red {n}", "cat", f"blue {m}") for n in range(100) for m in range(5)] + [user("Red  7")]
    keys = conversation_keys(prompts)
    assert len(set(keys)) == 100 and keys[-1] == keys[35]


def test_ratings_tell_apart_conversations_that_open_alike():
    replies = Reply("a", "sft"), Reply("b", "ppo")
    prompts = [chat("Hi", "Yes?", f"red {n}", *more) for n in range(30) for more in ([], ["cat", "blue"])]
    assert VoteTable.of(votes_in(Comparison(prompt, replies, (1, 2)) for prompt in prompts)).prompts == 30


def held_out(model, rows):
    found = compare([model], rows, tiny.letters, CompareConfig(max_new_tokens=2))
    return found.prompts.kept


def test_a_model_carries_what_it_and_its_ancestors_trained_on(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = tiny.questions(100), tiny.questions(50, seed=5)
    fresh = [{"question": f"owl map {n} new"} for n in range(7)]
    everything = SFTConfig(split=Split(0, 0))
    older = SFTTrainer(model(), first, everything, output="one/sft").train().model
    newer = SFTTrainer(older, second, everything, output="elsewhere/two/sft").train().model
    shutil.rmtree("one")
    export(newer, "exported")
    for folder in (newer, "exported", shutil.copytree(newer, "copied")):
        assert held_out(folder, first + second + fresh) == 7
    later = PPOTrainer("exported", first + tiny.questions(200, seed=9), PPOConfig(), rewards=[tiny.letters])
    assert later.splits.test and not {each.prompt[0]["content"] for each in later.splits.test} & {
        r["question"] for r in first
    }
    with pytest.raises(UserError, match="an earlier model was trained on it"):
        PPOTrainer("exported", fresh, PPOConfig(split=Split(0, 0)), rewards=[tiny.letters], eval_data=first)


def test_a_stage_that_was_archived_keeps_its_record_and_its_name(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run.parent, tmp_path / "project"))

    def writers(*models):
        arguments = ["--prompts", "qa.jsonl", "--max-new-tokens", "1", "--output", "out.jsonl", "--overwrite"]
        assert main(["sample", *models, *arguments]) == 0
        return [reply["model"] for reply in tiny.rows_of(tmp_path / "project/out.jsonl")[0]["replies"]]

    before, kept = writers("support/ppo")[0], held_out("support/ppo", "qa.jsonl")
    assert main(["ppo", "recipe.yaml", "--from", "ppo", "--ppo.iterations", "1"]) == 0
    assert writers("support/earlier/1/ppo", "support/ppo") == [before, "support/ppo.2"]
    assert held_out("support/earlier/1/ppo", "qa.jsonl") == kept < 40
    shutil.rmtree("support/earlier")
    assert writers("support/ppo")[0] == "support/ppo.2"
    assert json.loads((tmp_path / "project/support/ppo/settings.json").read_text())["round"] == 2
