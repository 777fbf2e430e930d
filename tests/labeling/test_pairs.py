import math
from collections import Counter

import pytest

from rlhf.data.records import Candidates, Reply
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.labeling import pairs as pairs_module
from rlhf.labeling.pairs import groups_of


def make_pairs(candidates, seed, tally=None, **options):
    return pairs_module.make_pairs(groups_of(candidates, seed, tally), seed, **options)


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
    assert make_pairs(groups, 0, per_prompt=2) == pairs[:20]
    assert pairs == make_pairs(groups, 0) != make_pairs(groups, 1)


def test_ids_depend_on_the_texts_alone():
    (one,), (other,) = make_pairs([group("p", "a", "b")], 0), make_pairs([group("p", "b", "a")], 1)
    assert one.id == other.id != make_pairs([group("q", "a", "b")], 0)[0].id


def test_the_closest_scores_come_first_and_each_reply_is_scored_once(monkeypatch):
    monkeypatch.setattr(pairs_module, "SCORING_BATCH_SIZE", 2)
    scored = []

    def reward(prompts, replies):
        scored.extend(replies)
        return [float(reply) * (10 if prompt == "steep" else 1) for prompt, reply in zip(prompts, replies, strict=True)]

    pairs = make_pairs([group("p", "-1", "3", "4"), group("steep", "0", "0.2")], 0, rewards=[reward])
    assert texts(pairs) == [("3", "4"), ("0", "0.2"), ("-1", "3"), ("-1", "4")]
    assert len(scored) == 5


def test_a_broken_reward_is_refused():
    with pytest.raises(UserError, match="not finite"):
        make_pairs([group("p", "a", "b")], 0, rewards=[lambda prompts, replies: [0.0, math.nan]])


def test_of_too_many_pairs_to_list_each_prompt_keeps_its_least_sure():
    groups = [group(f"p{n}", *(str(k * k) for k in range(200))) for n in range(11)]
    pairs = make_pairs(groups, 0, per_prompt=2, rewards=[lambda prompts, replies: list(map(float, replies))])
    assert texts(pairs) == [("0", "1")] * 11 + [("1", "4")] * 11


def test_a_round_begun_under_an_earlier_release_has_the_same_pairs_and_ids():
    pairs = make_pairs([group(prompt, "b ", "a", "c", "d") for prompt in "pq"], 0, per_prompt=2)
    assert [pair.id for pair in pairs] == [
        "ee9bbd6f01bc5cae",
        "74dde97397caba2b",
        "639e5e6b282bff03",
        "75a328bd236457f0",
    ]


def test_with_several_models_the_pairs_that_they_dispute_come_before_those_that_all_call_even():
    tables = [{"a": 0, "b": 0, "c": 3, "d": 40}, {"a": 100, "b": 100.1, "c": 98, "d": 120}]
    models = [lambda prompts, replies, table=table: [table[reply] for reply in replies] for table in tables]
    order = texts(make_pairs([group("p", *"abcd")], 0, rewards=models))
    assert order[:3] == [("b", "c"), ("a", "c"), ("a", "b")]
