import json
import os
from contextlib import ExitStack

import pytest

from rlhf.data.read import read_comparisons
from rlhf.errors import UserError
from rlhf.labeling.pairs import groups_of, make_pairs
from rlhf.labeling.queue import HOLD_SECONDS, LabelConfig, LabelQueue
from rlhf.labeling.store import open_store


@pytest.fixture
def output(tmp_path):
    return tmp_path / "votes.jsonl"


@pytest.fixture
def start(output, candidates):
    """Each call is a restart on the same output."""
    with ExitStack() as running:

        def start(count, **settings):
            running.close()
            config = LabelConfig(**{"overlap": 0} | settings)
            pairs = make_pairs(groups_of(candidates(count), config.seed), config.seed)
            return LabelQueue(pairs, running.enter_context(open_store(output)), config)

        yield start


def good_side(pair):
    return "left" if pair["left"].startswith("good") else "right"


def answer(queue, name, choice=None):
    """Answers the pair on this person's screen, by default for the good reply, and returns it."""
    pair = queue.next(name)["pair"]
    queue.vote(name, pair["id"], choice or good_side(pair))
    return pair


def test_the_reply_that_was_chosen_wins_on_whichever_side_it_was(start, output):
    queue = start(40)
    shown = [answer(queue, "a1") for _ in range(40)]
    assert 10 < sum(good_side(pair) == "left" for pair in shown) < 30
    assert "secret" not in json.dumps(shown)
    for pair, vote in zip(shown, read_comparisons(output), strict=True):
        assert [reply.text for reply in vote.replies] == [pair["left"], pair["right"]]
        assert (vote.prompt, vote.annotator) == (pair["turns"], "a1")
        assert vote.replies[vote.ranks.index(1)].model == "secret-tuned"
        assert vote.replies[vote.ranks.index(2)].model == "secret-base"
    assert queue.next("a1")["pair"] is None


def test_a_page_left_open_over_a_change_of_seed_flips_nothing(start, output):
    queue = start(12, seed=0)
    shown = [queue.next(f"a{n}")["pair"] for n in range(12)]
    queue = start(12, seed=1)
    for n, pair in enumerate(shown):
        queue.vote(f"a{n}", pair["id"], good_side(pair))
    assert [vote.replies[vote.ranks.index(1)].model for vote in read_comparisons(output)] == ["secret-tuned"] * 12


def test_a_restart_resumes_and_can_undo_votes_and_skips_in_order(start, output):
    queue = start(6)
    shown = [answer(queue, "a1", choice) for choice in ("left", "skip", "tie")]
    answer(queue, "a2", "right")
    before = queue.next("a1")
    queue = start(6)
    assert queue.next(" A1 ") == before
    assert (before["voted"], before["skipped"], before["remaining"]) == (2, 1, 3)
    assert [vote.ranks for vote in read_comparisons(output)] == [(1, 2), (1, 1), (2, 1)]
    for pair in reversed(shown):
        assert queue.undo("a1", queue.next("a1")["last"])["pair"] == pair
    assert [vote.annotator for vote in read_comparisons(output)] == ["a2"]
    assert start(6).next("a1")["remaining"] == 6


def test_a_repeated_request_changes_nothing(start, output):
    queue = start(3)
    answer(queue, "a1", "left")
    pair = answer(queue, "a1", "left")
    assert "already answered" in queue.vote("a1", pair["id"], "right")["notice"]
    assert [vote.ranks for vote in read_comparisons(output)] == [(1, 2), (1, 2)]
    queue.undo("a1", pair["id"])
    assert "already undone" in queue.undo("a1", pair["id"])["notice"]
    assert "no longer in this round" in queue.vote("a1", "unknown", "left")["notice"]
    assert len(list(read_comparisons(output))) == 1


def test_undo_takes_back_only_ones_own_vote(start, output):
    queue = start(1)
    pair = answer(queue, "a1")
    answer(queue, "a2")
    queue.undo("a1", pair["id"])
    assert [vote.annotator for vote in read_comparisons(output)] == ["a2"]


def test_skipped_pairs_can_be_revisited(start):
    queue = start(1)
    pair = answer(queue, "a1", "skip")
    assert start(1).next("a1")["pair"] is None
    assert start(1).revisit("a1")["pair"] == pair
    assert start(1).next("a1")["pair"] == pair


def test_people_share_the_work_except_for_the_overlap(start, output):
    queue = start(20, overlap=0.1, votes_per_pair=1)
    while busy := [name for name in ("a1", "a2") if queue.next(name)["pair"]]:
        for name in busy:
            answer(queue, name)
    ids = [vote.id for vote in read_comparisons(output)]
    assert len(set(ids)) == 20
    assert {i for i in ids if ids.count(i) == 2} == {queue.pairs[9].id, queue.pairs[19].id}


def test_a_pair_on_an_abandoned_screen_is_offered_again(start):
    queue = start(3)
    queue.clock = lambda: 0
    first = queue.next("a1")["pair"]["turns"]
    assert queue.next("a2")["pair"]["turns"] != first
    queue.clock = lambda: HOLD_SECONDS
    assert queue.next("a3")["pair"]["turns"] == first


def test_a_failed_write_leaves_the_file_and_the_pair_as_they_were(start, output, monkeypatch):
    queue = start(3)
    answer(queue, "a1")
    before = output.read_bytes(), queue.next("a1")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        answer(queue, "a1")
    assert (output.read_bytes(), queue.next("a1")) == before


def test_votes_from_elsewhere_and_the_files_mode_are_kept(start, output):
    earlier = '{"prompt": "p",  "replies": [{"text": "x"}, {"text": "y"}], "ranks": [1, 2]}'
    output.write_text(earlier)
    output.chmod(0o600)
    queue = start(2)
    pair = answer(queue, "a1")
    assert len(list(read_comparisons(output))) == 2
    queue.undo("a1", pair["id"])
    assert output.read_text() == earlier + "\n"
    assert output.stat().st_mode & 0o777 == 0o600


def test_a_file_of_something_else_is_left_alone(start, output):
    output.write_text('\n{"question": "p"}\n')
    with pytest.raises(UserError, match=r"votes.jsonl:2: this is not a line that `rlhf label` wrote"):
        start(1)
    assert output.read_text() == '\n{"question": "p"}\n'


@pytest.mark.parametrize("name", ["", "  ", "x" * 65, "a\x1b", "\ud800", "\u200b"])
def test_names_that_cannot_be_stored(start, name):
    with pytest.raises(UserError, match="Give a name"):
        start(1).next(name)


def test_a_file_with_two_spellings_of_a_name_opens_as_one_person(start, output):
    queue = start(3)
    first, _ = answer(queue, "Jos\u00e9"), answer(queue, "Jos\u00e9", "skip")
    skips = output.with_name("votes.jsonl.skipped")
    output.write_text(output.read_text() + output.read_text().replace("\u00e9", "e\u0301"))
    skips.write_text(skips.read_text().replace("Jos\u00e9", "JOSE\u0301"))
    view = start(3).revisit("\u200ejos\u00e9")
    assert (view["voted"], view["skipped"], skips.read_text()) == (1, 0, "")
    assert len(list(read_comparisons(output))) == 2
    queue = start(3)
    queue.undo("Jos\u00e9", first["id"])
    assert (output.read_text(), queue.votes.sum()) == ("", 0)
