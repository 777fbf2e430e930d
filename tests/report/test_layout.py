"""On a phone, on paper and in the dark."""

import shutil

import pytest

from tests.report.editing import edit_log, edit_summary
from tests.report.test_verdict import RELEASED

CUT_OFF = """[...document.querySelectorAll('main *')].filter(e => e.checkVisibility()
    && !e.closest('.choices, .token') && (
    e.getBoundingClientRect().right > innerWidth || e.scrollHeight > e.clientHeight + 1 && e.matches(%r)
)).map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture
def long(copy):
    """A run with long prompts, replies, tokens and reasons."""
    prompt = [{"role": "user", "content": "a line\n" * 40 + "w" * 300}]

    def scored(n, row):
        return row | {
            "prompt": prompt,
            "after": row["after"] | {"judge": n % 2},
            "before": row["before"] | {"judge": 0.5},
        }

    def lengthened(_, row):
        first = row["tokens"][0]
        first["policy"]["likeliest"][0][0] = first["text"] = " internationalisation" * 2
        return row | {"tokens": [first, first | {"text": "\n"}, first | {"text": ""}, *[first] * 100]}

    edit_log(copy / "ppo" / "held_out.jsonl", scored)
    edit_log(copy / "ppo" / "departures.jsonl", lengthened)
    data = edit_summary(copy / "sft")["data"]
    edit_summary(copy / "sft", data=data | {"dropped": {"a reason that goes on " * 8: 3}})
    return copy


def test_on_paper_nothing_is_folded_or_cut_off(long, view):
    page = view(long, width=700, media="print")
    assert page.evaluate(CUT_OFF % ".prompt") == []
    for part in ("#won > article", "#lost article", ".settings dd", "#data .quiet", ".tokens > .choices"):
        shown = page.locator(part).evaluate_all("all => all.map(e => e.checkVisibility())")
        assert shown and all(shown), part


@pytest.mark.parametrize(("width", "media"), [(390, "screen"), (700, "print"), (820, "screen")])
def test_the_table_of_methods_fits(tmp_path, view, width, media):
    page = view(shutil.copytree(RELEASED / "finished", tmp_path / "old"), width=width, media=media)
    assert page.locator("#methods td").count() and page.evaluate(CUT_OFF % "table") == []


def test_on_a_phone_a_tokens_choices_are_on_screen_with_their_percentages(long, view):
    page = view(long, width=390)
    assert page.evaluate(CUT_OFF % "table") == []
    (token := page.locator(".tokens .token").first).focus()
    panel = token.locator(".choices").bounding_box()
    assert panel["y"] >= 0 and panel["y"] + panel["height"] <= 800
    shares = token.locator("code + span").all()
    assert len(shares) == 10
    for share in shares:
        box, row = share.bounding_box(), share.locator("..").bounding_box()
        assert box["width"] > 20 and box["x"] + box["width"] <= row["x"] + row["width"] <= 390


def test_tokens_without_ink_can_be_pointed_at(long, view):
    tokens = view(long).locator(".tokens .token")
    assert all(tokens.nth(n).evaluate("e => e.getClientRects()[0].width") > 3 for n in (1, 2))


def test_the_dark_theme_is_for_screens(copy, view):
    page, red = view(copy, color_scheme="dark"), "e => +getComputedStyle(e).%s.match(/\\d+/)[0]"
    card = page.locator("#verdict")
    assert card.evaluate(red % "backgroundColor") < 50 and card.evaluate(red % "color") > 200
    assert "invert" in page.locator("img").first.evaluate("e => getComputedStyle(e).filter")
    page.emulate_media(media="print")
    assert card.evaluate(red % "color") < 50
