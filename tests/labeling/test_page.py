from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from rlhf.data.read import read_comparisons
from rlhf.data.records import Candidates, Reply

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>\n  <b>&amp;</b> **x** {{7*7}}'


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def sign_in(page, address, name="a1"):
    page.goto(address)
    page.get_by_label("Your name").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#task")).to_be_visible()


def press(page, key, counts):
    """Presses a key, waits for the counts that should follow, and returns the replies that were on screen."""
    shown = [page.locator(side).text_content() for side in ("#left", "#right")]
    page.keyboard.press(key)
    expect(page.locator("#counts")).to_have_text(counts)
    return shown


def stored(tmp_path):
    return [([r.text for r in vote.replies], vote.ranks) for vote in read_comparisons(tmp_path / "votes.jsonl")]


def test_a_session_by_keyboard_is_blind_and_local(page, start_server, candidates, tmp_path):
    _, address = start_server(candidates(4))
    requests = []
    page.on("request", lambda request: requests.append(request))
    sign_in(page, address, "tester 12")  # typing t, s, 1 and 2 in a name casts no vote
    assert page.locator("#left").bounding_box()["x"] < page.locator("#right").bounding_box()["x"]
    first = press(page, "ArrowLeft", "1 voted · 3 left")
    second = press(page, "1", "2 voted · 2 left")
    press(page, "u", "1 voted · 3 left")
    assert press(page, "ArrowRight", "2 voted · 2 left") == second
    skipped = press(page, "s", "2 voted · 1 skipped · 1 left")
    third = press(page, "t", "3 voted · 1 skipped · 0 left")
    assert stored(tmp_path) == [(first, (1, 2)), (second, (2, 1)), (third, (1, 1))]
    assert all(request.url.startswith(address) and "secret" not in request.response().text() for request in requests)
    page.reload()
    page.get_by_role("button", name="Look again at the 1 skipped").click()
    expect(page.locator("#left")).to_have_text(skipped[0])


def test_markup_stays_text_and_nothing_overflows_a_narrow_window(page, start_server):
    earlier = [{"role": role, "content": "An earlier turn.\n" * 20} for role in ("user", "assistant")]
    prompt = [*earlier, {"role": "user", "content": MARKUP}]
    _, address = start_server([Candidates(prompt, (Reply(MARKUP), Reply("w" * 500)))])
    page.set_viewport_size({"width": 360, "height": 640})
    sign_in(page, address, "<i>a1</i>")
    assert {page.locator(side).text_content() for side in ("#left", "#right")} == {MARKUP, "w" * 500}
    question = page.locator("#conversation .text").last
    assert question.text_content() == MARKUP
    expect(question).to_be_in_viewport()
    assert page.locator("#who").text_content() == "<i>a1</i>"
    assert page.locator("body img, body script, body b, body i").count() == 0
    assert page.title() == "Which reply is better?"
    assert page.locator("html").evaluate("html => html.scrollWidth") <= 360


def test_a_held_key_or_a_double_click_is_one_vote(page, start_server, candidates, tmp_path):
    sign_in(page, start_server(candidates(6))[1])
    page.keyboard.down("ArrowLeft")
    expect(page.locator("#counts")).to_have_text("1 voted · 5 left")
    page.keyboard.down("ArrowLeft")
    page.keyboard.up("ArrowLeft")
    page.get_by_role("button", name="Reply 2").hover()
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect(page.locator("#counts")).to_have_text("2 voted · 4 left")
    page.keyboard.press("Space")
    press(page, "t", "3 voted · 3 left")
    assert [ranks for _, ranks in stored(tmp_path)] == [(1, 2), (2, 1), (1, 1)]


def test_the_page_waits_for_a_killed_server_and_goes_on(page, start_server, candidates, tmp_path):
    process, address = start_server(candidates(3))
    sign_in(page, address)
    first = press(page, "ArrowLeft", "1 voted · 2 left")
    process.kill()
    process.wait()
    second = press(page, "ArrowRight", "1 voted · 2 left")
    expect(page.get_by_role("alert")).to_contain_text("No answer from the server")
    assert stored(tmp_path) == [(first, (1, 2))]
    start_server(candidates(3), urlsplit(address).port)
    assert press(page, "ArrowRight", "2 voted · 1 left") == second
    expect(page.get_by_role("alert")).to_be_hidden()
    assert stored(tmp_path) == [(first, (1, 2)), (second, (2, 1))]
