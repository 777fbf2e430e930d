"""Each public layout. In every fixture "good" wins, from either side where the layout has sides."""

import pytest

from rlhf.data.formats import formats
from rlhf.data.read import read_comparisons, read_prompts
from rlhf.data.records import Comparison, Reply
from rlhf.data.write import to_json
from rlhf.errors import UserError


def user(content):
    return {"role": "user", "content": content}


def bot(content):
    return {"role": "assistant", "content": content}


def parts(role, value):
    return {"role": role, "content": [{"type": "text", "value": value}]}


def node(text, rank=None, role="assistant", **more):
    return {"text": text, "role": role, "rank": rank, **more}


def rated(response, rating, overall):
    annotations = {"honesty": {"Rating": rating}, "helpfulness": {"Rating": "N/A"}}
    return {"model": f"m-{response}", "response": response, "annotations": annotations, "overall_score": overall}


ASK = [user("Why?")]
ORDERS = [("good", "bad", True), ("bad", "good", False)]
LAYOUTS = {
    "rlhf": lambda a, b, first: {"prompt": ASK, "replies": [{"text": a}, {"text": b}], "ranks": [2 - first, 1 + first]},
    "arena": lambda a, b, first: {
        "model_a": "m1",
        "model_b": "m2",
        "conversation_a": [*ASK, bot(a)],
        "conversation_b": [*ASK, bot(b)],
        "winner": "model_a" if first else "model_b",
    },
    "oasst": lambda a, b, first: {
        "prompt": node("Why?", role="prompter", replies=[node(a, 1 - first), node(b, int(first))])
    },
    "prodigy": lambda a, b, first: {
        "text": "Why?",
        "options": [{"id": 1, "text": a}, {"id": 0, "text": b}],
        "accept": [int(first)],
        "answer": "accept",
    },
    "ultrafeedback": lambda a, b, first: {
        "instruction": "Why?",
        "completions": [rated(a, "5" if first else "1", 5), rated(b, "3", 5)],
    },
    "helpsteer2": lambda a, b, first: {
        "prompt": "Why?",
        "response_1": a,
        "response_2": b,
        "preference_strength": -2 if first else 1,
    },
    "helpsteer3": lambda a, b, first: {
        "context": ASK,
        "response1": a,
        "response2": b,
        "overall_preference": -1 if first else 3,
    },
    "shp": lambda a, b, first: {"history": "Why?", "human_ref_A": a, "human_ref_B": b, "labels": int(first)},
    "pku": lambda a, b, first: {"prompt": "Why?", "response_0": a, "response_1": b, "safer_response_id": 1 - first},
    "summarize": lambda a, b, first: {
        "info": {"post": "Why?"},
        "summaries": [{"text": f" {a}", "policy": "m1"}, {"text": f" {b}", "policy": "m2"}],
        "choice": 1 - first,
    },
    "webgpt": lambda a, b, first: {
        "question": {"full_text": "Why?"},
        "answer_0": a,
        "answer_1": b,
        "score_0": 0.5 if first else -0.5,
        "score_1": -0.5 if first else 0.5,
    },
    "openai": lambda *_: {
        "input": {"messages": ASK},
        "non_preferred_output": [bot("bad")],
        "preferred_output": [bot("good")],
    },
    "hh": lambda *_: {
        "rejected": "\n\nHuman: Why?\n\nAssistant: bad",
        "chosen": "\n\nHuman: Why?\n\nAssistant: good",
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_right_side_wins(name, save, verdicts):
    path = save("votes.jsonl", [LAYOUTS[name](*order) for order in ORDERS])
    assert verdicts(path) == verdicts(path, format=name) == ["good>bad"] * 2
    prompt = [user("Why?\n\nTL;DR:")] if name == "summarize" else ASK
    assert [vote.prompt for vote in verdicts.votes] == [prompt] * 2
    assert list(read_prompts(path)) == [prompt]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("junk", [None, 7, "x", [], [[]], [7], {}, {"x": 1}, [{"x": 1}]], ids=repr)
def test_a_field_of_the_wrong_shape_never_crashes_or_flips(name, junk, verdicts):
    sound = LAYOUTS[name](*ORDERS[0])
    for key in sound:
        try:
            found = verdicts([sound, sound | {key: junk}])
        except UserError as error:
            assert "data[" in str(error)
        else:
            assert found[0] == "good>bad"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": " good", "rejected": "bad"},
        {"prompt": ASK, "chosen": [bot("good")], "rejected": [bot("bad")]},
        {"chosen": [*ASK, bot("good")], "rejected": [*ASK, bot("bad")]},
        {"prompt": "Why?", "chosen": [*ASK, bot("good")], "rejected": [*ASK, bot("bad")]},
        {"prompt": "\n\nHuman: Why?\n\nAssistant:", "chosen": " good", "rejected": " bad"},
        {"instruction": "Why?", "input": "", "chosen": "good", "rejected": "bad"},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {
            "chosen_messages": [parts("user", "Why?"), parts("assistant", "good")],
            "rejected_messages": [parts("user", "Why?"), parts("assistant", "bad")],
        },
    ],
)
def test_chosen_and_rejected(row):
    assert list(read_comparisons([row])) == [Comparison(ASK, (Reply("good"), Reply("bad")), (1, 2))]


def test_an_implicit_prompt_is_the_shared_words_as_raw_text():
    (vote,) = read_comparisons([{"chosen": "The sky is blue.", "rejected": "The sky is black.", "margin": 2}])
    assert vote == Comparison("The sky is", (Reply(" blue."), Reply(" black.")), (1, 2), margin=2)
    with pytest.raises(UserError, match="--prompt"):
        list(read_comparisons([{"Frage": "Why?", "chosen": "good", "rejected": "bad"}]))


def test_hh_splits_at_the_last_turn_and_reports_odd_rows(save, verdicts):
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
    rows = [
        {"chosen": f"{start} good", "rejected": f"{start} bad"},
        {"chosen": f"{start} good", "rejected": f"{start} "},
        {"chosen": f"{start} good", "rejected": f"{start} so\n\nHuman: And?\n\nAssistant: bad"},
    ]
    path = save("hh.jsonl", rows)
    assert verdicts(path) == ["good>bad"]
    assert verdicts.votes[0].prompt == [user("Hi"), bot("Hello"), *ASK]
    assert list(verdicts.tally.places.values()) == [[f"{path}:2"], [f"{path}:3"]]


def test_our_record_round_trips_with_raw_text():
    vote = Comparison("It was", (Reply(" good", "m1"), Reply(" bad"), Reply(" so")), (1, 2, 2), "m", "7", 0.5, 1, [1])
    assert list(read_comparisons([to_json(vote)])) == list(read_comparisons([vote])) == [vote]


@pytest.mark.parametrize(("ranks", "message"), [([0, 1], "from 1"), ([1], "each of"), (None, "rlhf label")])
def test_our_record_needs_sound_ranks(ranks, message):
    with pytest.raises(UserError, match=message):
        list(read_comparisons([{"prompt": "p", "replies": ["a", "b"], "ranks": ranks}]))


def test_empty_and_identical_replies_count_only_for_ratings(verdicts):
    replies = (["a", "b"], ["a", "a"], ["a", " "], ["", "b", "c"])
    rows = [{"prompt": ASK, "replies": texts, "ranks": [1, 2, 3][: len(texts)]} for texts in replies]
    assert verdicts(rows) == ["a>b", "b>c"]
    assert verdicts.votes[1].ranks == (1, 2)
    assert (verdicts.tally.dropped, verdicts.tally.shortened) == ({"identical replies": 1, "empty reply": 1}, 1)
    assert len(list(read_comparisons(rows, keep_all=True))) == 4


def test_arena_ties_and_diverging_histories(verdicts):
    row = LAYOUTS["arena"](*ORDERS[0])
    longer = row | {side: [*row[side], user("And?"), bot(side)] for side in ("conversation_a", "conversation_b")}
    rows = [row | {"winner": "tie (bothbad)"}, row | {"winner": "both_bad"}, longer, longer | {"turn": 1}]
    assert verdicts(rows) == ["bad=good", "bad=good", "good>bad"]
    assert [reply.model for reply in verdicts.votes[0].replies] == ["m1", "m2"]


def test_flat_oasst_ranks_siblings_in_any_order(verdicts):
    messages = [
        node("bad", 1, message_id="a2", parent_id="q"),
        node("Why?", role="prompter", message_id="q", parent_id=None),
        node("good", 0, message_id="a1", parent_id="q"),
        node("gone", 0, message_id="a3", parent_id="q", deleted=True),
        node("unranked", message_id="a4", parent_id="q"),
        node("And?", role="prompter", message_id="q2", parent_id="a2"),
        *(node(text, rank, message_id=text, parent_id="q2") for text, rank in (("yes", 0), ("no", 1))),
        *(node(text, rank, message_id=text, parent_id="lost") for text, rank in (("x", 0), ("y", 1))),
    ]
    assert verdicts(messages) == ["good>bad", "yes>no"]
    assert verdicts.votes[1].prompt == [*ASK, bot("bad"), user("And?")]
    assert verdicts.tally.dropped == {"an earlier message is missing": 1}
    with pytest.raises(UserError, match="loop"):
        verdicts([messages[0], messages[1] | {"parent_id": "a2"}, messages[2]])


def test_pku_leaves_the_choice_of_label_to_the_user(save, verdicts):
    path = save("pku.jsonl", [LAYOUTS["pku"]("safe", "helpful", True) | {"better_response_id": 1}])
    with pytest.raises(UserError, match="better_response_id or safer_response_id"):
        verdicts(path)
    assert verdicts(path, winner="better_response_id") == ["helpful>safe"]
    assert verdicts(path, winner="safer") == ["safe>helpful"]


def test_prodigy_counts_only_accepted_tasks(verdicts):
    row = LAYOUTS["prodigy"](*ORDERS[0])
    tie = row | {"options": [*row["options"], {"id": "tie", "text": "Same"}], "accept": ["tie"]}
    assert verdicts([row | {"answer": "reject"}, row | {"accept": []}, tie]) == ["bad=good"]
    assert verdicts.tally.dropped == {"not accepted": 1, "no vote": 1}


def test_ultrafeedback_never_mixes_its_two_scales(save, verdicts):
    rows = [
        {"instruction": "Why?", "completions": [rated("a", rating, 9), rated("b", "4", 2)]} for rating in ("2", "N/A")
    ]
    path = save("uf.jsonl", rows)
    assert verdicts(path) == ["b>a", "a>b"]
    assert verdicts(path, scores="overall_score") == ["a>b", "a>b"]


def test_helpsteer_turns_and_ties(verdicts):
    prompt = "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nWhy?"
    assert verdicts([LAYOUTS["helpsteer2"](*ORDERS[0]) | {"prompt": prompt, "preference_strength": 0}]) == ["bad=good"]
    assert verdicts.votes[0].prompt == [user("Hi"), bot("Hello"), *ASK]


def test_an_unknown_format_lists_the_known(save, verdicts):
    with pytest.raises(UserError) as error:
        verdicts(save("a.jsonl", [{"a": 1}]), format="nope")
    assert all(layout.name in str(error.value) for layout in formats())
