"""Each page's commands, recipes and programs, in order, with tiny models under the names that they use."""

import io
import itertools
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest
import yaml

from rlhf import config
from rlhf.cli import label, main
from rlhf.rollout import policies
from tests import tiny
from tests.manual.pages import PAGES, blocks

# Public data and hours of work, or code that test_architecture.py runs.
ELSEWHERE = ("results.md", "performance.md", "architecture.md")
NEEDS_A_NETWORK = ("Anthropic/hh-rlhf", "http://localhost:8000")
LANGUAGE_MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
RECIPE = """
model: HuggingFaceTB/SmolLM2-135M
output: runs/support
sft: {data: qa.xlsx}
reward: {data: votes.jsonl}
ppo: {iterations: 40}
"""
REWARDS = "def brevity(prompts, replies):\n    return [-len(reply) for reply in replies]\n"
SMALLER = {"max_new_tokens": 6, "prompts_per_iteration": 4, "eval_size": 50, "eval_replies": 8}


def shrink(patch):
    """Fewer and shorter steps, at a rate that suits a tiny model; and somebody who votes for the longer reply."""
    check = config.StageConfig.__post_init__

    def shrunk(self):
        check(self)
        values = vars(self)
        values |= {key: min(values[key] or most, most) for key, most in SMALLER.items() if key in values}
        values |= {"iterations": min(-(-values["iterations"] // 40), 3)} if values.get("iterations", 0) > 3 else {}
        values |= {"guard": replace(self.guard, replies=8)} if values.get("guard") else {}
        values |= {"learning_rate": 1e-2} if isinstance(self, config.SFTConfig | config.RewardConfig) else {}

    def vote(desk, listener):
        while pair := desk.next("test").get("pair"):
            desk.vote("test", pair["id"], "left" if len(pair["left"]) > len(pair["right"]) else "right")

    patch.setattr(config.StageConfig, "__post_init__", shrunk)
    patch.setattr(policies, "REPLY_TOKENS", 6)
    patch.setattr(label, "serve", vote)
    patch.setattr(label, "listen", lambda port, listen=label.listen: listen(0))


@pytest.fixture(scope="module")
def home(model, tmp_path_factory):
    """What the pages take a reader to have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("manual"))
        shrink(patch)
        for name in LANGUAGE_MODELS:
            shutil.copytree(model(), name)
        for name in ("unitary/toxic-bert", "OpenAssistant/reward-model-deberta-v3-large-v2"):
            tiny.save_model(name, "bert", head="SequenceClassification", id2label={0: "toxic"})
        write_data()
        assert main(["run", "recipe.yaml"]) == 0
        shutil.copytree("runs/support", "runs/other")
        assert main(["export", "runs/support/reward", "--output", "support-reward"]) == 0
    return folder


def write_data():
    qa = [(row["question"], row["answer"]) for row in tiny.questions(160)]
    votes = [(row["prompt"][0]["content"], *(each["text"] for each in row["replies"]), "a") for row in tiny.pairs(160)]
    battles = [
        (n, f"q{n}", *pair, "model_a") for n, pair in enumerate(itertools.permutations(["sft", "ppo", "base"], 2))
    ]
    tables = {
        "qa.xlsx qa.csv questions.csv answers.csv": [("Question", "Answer"), *qa],
        "2025.csv 2026.csv other.csv": [("Customer wrote", "Agent wrote"), *qa],
        "votes.xlsx votes.csv": [("question", "a", "b", "winner"), *votes],
        "log.csv": [("id", "prompt", "model_a", "model_b", "winner"), *battles],
    }
    for names, rows in tables.items():
        for name in names.split():
            save_table(name, rows)
    tiny.write_rows(Path("votes.jsonl"), tiny.pairs(160))
    tiny.write_rows(Path("prompts.jsonl"), tiny.questions(60))
    tiny.write_rows(Path("corpus.jsonl"), [{"text": answer} for _, answer in qa])
    tiny.write_rows(Path("replies.jsonl"), [{key: row[key] for key in ("prompt", "replies")} for row in tiny.pairs(9)])
    for name, text in {
        "prompts.txt": "\n".join(q for q, _ in qa[:40]),
        "recipe.yaml": RECIPE,
        "my_rewards.py": REWARDS,
    }.items():
        Path(name).write_text(text)


def save_table(name, rows):
    if name.endswith(".csv"):
        Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)


def write_import_files():
    """import.md's files have columns of their own."""
    save_table("votes.csv", [("question", "old", "new", "best"), ("Why?", "tea", "owl", 1), ("How?", "fig", "map", 0)])
    save_table("log.csv", [("id", "left", "right", "winner"), (1, "sft", "ppo", "left")])
    tiny.write_rows(Path("texts.jsonl"), [{"id": 1, "text": "Why?", "result_left": "tea", "result_right": "owl"}])
    tiny.write_rows(Path("export.json"), tiny.pairs(5))


def run_commands(text, home):
    for line in text.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "cd":
            for name in ("HuggingFaceTB", "qa.xlsx"):
                Path(*words, name).symlink_to(home / name)
            os.chdir(*words)
        elif program == "rlhf":
            if (
                words[0] == "run" and "my-run" in words[1]
            ):  # the sample data is English, which a tiny model cannot learn
                words += ["--model", LANGUAGE_MODELS[0], "--sft.epochs", "0.05", "--reward.epochs", "0.05"]
                words += ["--ppo.require_useful_reward", "false"]
            if words[0] == "run" and Path.cwd().name == "shop":  # to learn its voter's rule from so few votes
                words += ["--reward.epochs", "4"]
            if words[0] in ("import", "label", "score") and "--output" in words:  # alternatives that share a name
                Path(words[words.index("--output") + 1]).unlink(missing_ok=True)
            assert main(words) == 0, line


def run_recipe(text, number):
    """A whole recipe takes the place of recipe.yaml, for the commands after it. A part is laid over the usual one."""
    keys = yaml.safe_load(text)
    if "model" in keys:
        Path("recipe.yaml").write_text(text)
        return
    usual = yaml.safe_load(RECIPE) | {"output": f"runs/part-{number}", "sft": None, "ppo": {"iterations": 1}}
    merged = usual | keys | {"ppo": usual["ppo"] | keys.get("ppo", {})}
    if "trackers" in keys:
        merged["trackers"] = keys["trackers"][:1]  # the one that is installed
    Path("part.yaml").write_text(yaml.safe_dump(merged))
    assert main(["run", "part.yaml"]) == 0, text


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in ELSEWHERE and blocks(p)], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n"))
    shrink(monkeypatch)
    if page.name == "runs.md":  # a run is known by its own folders, which have been copied
        assert main(["run", "recipe.yaml", "--from", "sft"]) == 0
    if page.name == "import.md":
        write_import_files()
    names = {}
    for number, (language, text) in enumerate(blocks(page)):
        if any(each in text for each in NEEDS_A_NETWORK):
            continue
        if language == "sh":
            run_commands(text, home)
        elif language == "yaml":
            run_recipe(text, number)
        elif language == "python" and text.startswith("# "):
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "python":
            exec(text, names)
    if page.name in ("README.md", "training.md"):
        assert main(["run", "recipe.yaml", "--output", "runs/last"]) == 0
