import json
import math
import re
import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import pytest
import torch
import transformers

from rlhf import write_report
from rlhf.cli import main
from tests import tiny
from tests.report.editing import edit_summary, sections

MARKUP = (
    '</div><b id="injected">bold</b><img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }}'
)


def test_a_run_ends_with_a_report_that_has_every_part_and_needs_no_torch(run, tmp_path):
    page, summary = (run / "report.html").read_text(), json.loads((run / "ppo" / "summary.json").read_text())
    parts = ["According to an automatic judge", "1 dropped: empty reply", "<h3>Loss", "Calibration", "Length bias"]
    parts += ["Reward against KL", "<h2>Leaderboard", "Answers side by side", "Where the policy left"]
    assert (places := [page.index(part) for part in parts]) == sorted(places)
    assert f"<b>{summary['judge_win_rate']:.0%}</b>" in page
    script = "import sys, rlhf; rlhf.write_report(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, run, tmp_path / "a.html"], check=True)
    assert (tmp_path / "a.html").read_text() == page


def test_the_token_view_has_both_models_own_probabilities(run):
    (row, *_), words = (
        tiny.rows_of(run / "ppo" / "departures.jsonl"),
        transformers.AutoTokenizer.from_pretrained(run / "ppo" / "model"),
    )
    reply = tiny.rows_of(run / "ppo" / "held_out.jsonl")[0]["after"]
    ids = torch.tensor([words.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]])
    for name, stage in (("policy", "ppo"), ("reference", "sft")):
        best = (tiny.plain_model(run / stage / "model")(input_ids=ids).logits[0, -1] / 0.8).log_softmax(0).max(0)
        assert row["tokens"][0][name]["likeliest"][0] == [
            words.decode(best.indices),
            pytest.approx(best.values.item(), abs=1e-4),
        ]
    assert math.fsum(t["policy"]["log_prob"] - t["reference"]["log_prob"] for t in row["tokens"]) == pytest.approx(
        reply["kl"], abs=1e-3
    )
    assert reply["reply"] in "".join(token["text"] for token in row["tokens"])


def test_in_a_browser_markup_is_text_nothing_is_fetched_and_tokens_show_their_choices(copy, browser):
    rows, views = (tiny.rows_of(copy / "ppo" / file) for file in ("held_out.jsonl", "departures.jsonl"))
    rows[0]["prompt"][0]["content"] = rows[0]["after"]["reply"] = MARKUP
    views[0]["tokens"][0]["text"] = views[0]["tokens"][0]["reference"]["likeliest"][0][0] = MARKUP
    tiny.write_rows(copy / "ppo" / "held_out.jsonl", rows)
    tiny.write_rows(copy / "ppo" / "departures.jsonl", views)
    votes = tiny.write_rows(copy / "votes.jsonl", [{"model_a": MARKUP[:60], "model_b": "b", "winner": "model_a"}])
    page, fetched = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(address := write_report(copy, votes=[votes]).as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [address]
    assert page.locator("#injected, script").count() == 0 and page.title() == "support: training report"
    assert page.locator("#answers [data-side=after] .text").first.inner_text() == MARKUP
    assert MARKUP[:60] in page.inner_text("#leaderboard")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    page.locator(".tokens .token").first.focus()
    assert MARKUP in page.locator(".token .choices:visible").inner_text()


def test_an_unfinished_run_is_reported_from_what_is_there(copy):
    for file in ("summary.json", "held_out.jsonl", "departures.jsonl"):
        (copy / "ppo" / file).unlink()
    settings = copy / "ppo" / "settings.json"
    settings.write_text(settings.read_text().replace('"iterations": 6', '"iterations": 24'))
    with (copy / "ppo" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "seconds": 1, "tokens": 9, "reward": null}\n{"step": 8, "sec')
    page = write_report(copy).read_text()
    assert all(part in page for part in ("has not finished", "model healthy", "latest replies"))
    written = re.search(r"7 of 24 iterations</b>, as of ([\d-]+ [\d:]+)", page)[1]
    assert datetime.now() - datetime.fromisoformat(written) < timedelta(minutes=5)
    for file in ("metrics.jsonl", "checks.jsonl", "samples.jsonl"):
        (copy / "ppo" / file).unlink()
    assert "0 of 24 iterations" in write_report(copy).read_text()
    shutil.rmtree(copy / "ppo")
    assert "no PPO or DPO stage yet" in write_report(copy).read_text()
    assert "Held-out loss" in write_report(copy / "sft").read_text()
    (copy / "reward" / "summary.json").unlink()
    steps = len(tiny.rows_of(copy / "reward" / "metrics.jsonl"))
    assert f"{steps} of {steps} steps" in write_report(copy).read_text()


def test_every_count_is_there_and_says_what_it_counts(copy):
    eval_data = {"read": 120, "kept": 108, "dropped": {"no winner": 12}, "shortened": 2, "noted": {"have tools": 5}}
    data = edit_summary(copy / "reward")["data"] | {"test": 95, "eval_data": eval_data}
    edit_summary(copy / "reward", data=data, pairs=73)
    text = sections(copy)["data"]
    assert "eval_data 120 judgements read, 108 kept, 2 of them shortened. 12 dropped: no winner 5 have tools" in text
    assert "All judgements of the same replies make one comparison" in text
    assert "73 pairs of replies with a winner, from the 95 test comparisons" in text


def test_mistakes_are_named(copy, capsys):
    assert main(["report", str(copy.parent)]) == 2
    assert main(["report", str(copy), "--output", str(copy / "ppo" / "summary.json")]) == 2
    (copy / "sft" / "metrics.jsonl").write_text("oops\n")
    assert main(["report", str(copy)]) == 2
    said = capsys.readouterr().err
    assert all(words in said for words in ("holds no run", "must end in .html", "metrics.jsonl is damaged"))
