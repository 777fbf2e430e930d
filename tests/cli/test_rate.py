import json
import math
import subprocess
import sys

import pytest

from rlhf.cli import main

LOG = "prompt,model_a,model_b,winner\np1,sft,ppo,model_b\np2,ppo,sft,model_a\np3,ppo,sft,tie\np4,sft,ppo,tie\n"
HALF_LEAD = 200 * math.log10(3)


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)


def rated(capsys, *arguments):
    assert main(["rate", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_json_is_best_first_on_the_elo_scale(capsys):
    best, worst = rated(capsys, "log.csv")["ratings"]
    assert list(best) == ["name", "rating", "low", "high", "votes"]
    assert (best["name"], best["votes"], worst["name"]) == ("ppo", 4, "sft")
    assert (best["rating"], worst["rating"]) == pytest.approx((1000 + HALF_LEAD, 1000 - HALF_LEAD))
    assert best["low"] < 1000 < best["rating"] < best["high"]


def test_elo_and_the_importers_flags(capsys, tmp_path):
    (tmp_path / "sheet.csv").write_text("ask,one,two,by one,by two,best\nWhy?,No idea.,Because.,sft,ppo,0\n")
    flags = ["--prompt", "ask", "--replies", "one", "two", "--models", "by one", "by two", "--winner-values", "1", "0"]
    ratings = rated(capsys, "sheet.csv", *flags, "--method", "elo", "--k", "32")["ratings"]
    assert [(r["name"], r["rating"]) for r in ratings] == [("ppo", 1016), ("sft", 984)]


def test_files_of_different_layouts_are_rated_together(capsys, tmp_path):
    replies = [{"text": "x", "model": "sft"}, {"text": "y", "model": "ppo"}]
    (tmp_path / "votes.jsonl").write_text(json.dumps({"prompt": "p1", "replies": replies, "ranks": [2, 1]}))
    result = rated(capsys, "log.csv", "votes.jsonl")
    assert (result["votes"], result["prompts"]) == (5, 4)
    assert result["ratings"][0]["rating"] == pytest.approx(1000 + 200 * math.log10(4))


def test_the_table_shows_names_as_text_and_tells_what_was_dropped(capsys, tmp_path):
    (tmp_path / "log.csv").write_text(LOG.replace("ppo", "[red]ppo\x1b[2J") + "p5,sft,sft,tie\n")
    assert main(["rate", "log.csv", "--plot", "plots/board.png"]) == 0
    out, err = capsys.readouterr()
    first = out.splitlines()[3].split()
    assert (first[:2], first[-2:]) == (["1", "1095"], ["4", "[red]ppo\ufffd[2J"])
    assert "1 dropped: a model against itself (log.csv:6)" in err
    assert (tmp_path / "plots/board.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "missing.csv: no such file"),
        (["log.csv", "--method", "glicko"], "'bt', 'elo'"),
        (["log.csv", "--resamples", "1"], "at least 40"),
        (["log.csv", "--k", "0"], "greater than 0"),
        (["log.csv", "--plot", "log.csv"], "must end in .png"),
        (["log.csv", "--winner", "best"], "no column 'best'"),
    ],
)
def test_mistakes(capsys, arguments, message):
    assert main(["rate", *arguments]) == 2
    out, err = capsys.readouterr()
    assert (out, message in err) == ("", True), err


def test_nothing_slow_is_imported():
    slow = {"torch", "transformers", "datasets", "pandas", "evalica", "matplotlib", "scipy.stats"}
    code = f"import sys, rlhf.cli; assert rlhf.cli.main(['rate', 'log.csv']) == 0; print({slow} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("set()\n")
