from tests import tiny
from tests.report.editing import edit_log, edit_summary, sections


def with_scores(run, scores):
    """`scores(n)` are the judge's for the policy, the reference and the untouched model."""

    def change(n, row):
        sides = zip(("after", "before", "start"), scores(n), strict=True)
        return row | {side: row[side] | {"judge": score, "reply": f"{side} {n}."} for side, score in sides}

    return len(tiny.rows_of(edit_log(run / "ppo" / "held_out.jsonl", change)))


def test_every_regression_can_be_read_beside_the_untouched_models_reply(copy, view):
    rows = with_scores(copy, lambda n: (0, n + 1 if n < 7 else -1, 0))
    page = view(copy)
    assert f"the policy lost 7 of {rows}" in page.inner_text("#lost > summary")
    page.click("#lost details summary")
    for side in ("start", "before", "after"):
        replies = page.locator(f"#lost [data-side={side}] .text:visible").all_inner_texts()
        assert replies == [f"{side} {n}." for n in reversed(range(7))]
    assert page.locator("#won article").count() == rows - 7


def test_a_pairwise_judges_share_for_the_untouched_model_is_against_the_policy(copy):
    with_scores(copy, lambda n: (None, None, None) if n == 0 else (0, 1, 0))
    against_start = edit_summary(copy / "ppo")["against_start"]
    edit_summary(copy / "ppo", against_start=against_start | {"win_rate": 1.0})
    text = sections(copy)["answers"].replace(", cut off", "")
    assert "Untouched (the policy won) start 1. Reference (the policy lost)" in text and "No verdict: 1 of" in text
    edit_summary(copy / "ppo", against_start=against_start | {"win_rate": 0.5})  # so these are plain scores
    assert "Untouched, judge 0.00 (a tie) start 1." in sections(copy)["answers"].replace(", cut off", "")
