import math
from collections import Counter

import pytest

from rlhf.data.records import Candidates, Reply
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.labeling import pairs as pairs_module
from rlhf.labeling.pairs import first_of_each_prompt, least_sure_first, make_pairs


def group(prompt, *texts):
    return Candidates(prompt, tuple(Reply(text, f"model {n}") for n, text in enumerate(texts)))


def texts(pairs):
    return [tuple(reply.text for reply in pair.replies) for pair in pairs]


def test_every_two_different_replies_are_one_pair():
    tally = Tally()
    pairs = make_pairs([group("p", "b", "a", "", "a"), group("p", "a", "b"), group("q", "same", "same ")], 0, tally)
    assert sorted(texts(pairs)) == [("", "a"), ("", "b"), ("a", "b")]
    assert tally.dropped == {"no two different replies": 1}


def test_a_reply_that_two_models_wrote_is_credited_to_either():
    pairs = make_pairs([group(f"p{n}", "a", "a", "b") for n in range(200)], 0)
    assert 70 < Counter(pair.replies[0].model for pair in pairs)["model 0"] < 130


def test_each_prompt_comes_once_before_any_comes_again():
    groups = [group(f"p{n}", "a", "b", "c") for n in range(10)]
    pairs = make_pairs(groups, 0)
    assert [len({pair.prompt for pair in pairs[start : start + 10]}) for start in (0, 10, 20)] == [10, 10, 10]
    assert first_of_each_prompt(pairs, 2) == pairs[:20]
    assert pairs == make_pairs(groups, 0) != make_pairs(groups, 1)


def test_ids_depend_on_the_texts_alone():
    (one,), (other,) = make_pairs([group("p", "a", "b")], 0), make_pairs([group("p", "b", "a")], 1)
    assert one.id == other.id != make_pairs([group("q", "a", "b")], 0)[0].id


def test_the_closest_scores_come_first_and_each_reply_is_scored_once(monkeypatch):
    monkeypatch.setattr(pairs_module, "REPLIES_A_CALL", 2)
    scored = []

    def reward(prompts, replies):
        scored.extend(replies)
        return [float(reply) * (10 if prompt == "steep" else 1) for prompt, reply in zip(prompts, replies, strict=True)]

    pairs = least_sure_first(make_pairs([group("p", "-1", "3", "4"), group("steep", "0", "0.2")], 0), reward)
    assert texts(pairs) == [("3", "4"), ("0", "0.2"), ("-1", "3"), ("-1", "4")]
    assert len(scored) == 5


def test_a_broken_reward_is_refused():
    with pytest.raises(UserError, match="not finite"):
        least_sure_first(make_pairs([group("p", "a", "b")], 0), lambda prompts, replies: [0.0, math.nan])


def test_too_many_pairs_are_refused(monkeypatch):
    monkeypatch.setattr(pairs_module, "MAX_PAIRS", 5)
    with pytest.raises(UserError, match="more than 5 pairs"):
        make_pairs([group("p", *"abcd")], 0)


def test_with_several_models_the_pairs_that_they_dispute_come_before_those_that_all_call_even():
    tables = [{"a": 0, "b": 0, "c": 3, "d": 40}, {"a": 100, "b": 100.1, "c": 98, "d": 120}]
    models = [lambda prompts, replies, table=table: [table[reply] for reply in replies] for table in tables]
    order = texts(least_sure_first(make_pairs([group("p", *"abcd")], 0), *models))
    assert order[:3] == [("b", "c"), ("a", "c"), ("a", "b")]
