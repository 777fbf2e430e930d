"""Each public layout. In every fixture "good" wins, from either side where the layout has sides."""

import pytest

from rlhf.data.formats import formats
from rlhf.data.read import read_candidates, read_comparisons, read_demonstrations, read_prompts
from rlhf.data.records import Comparison, Demonstration, Reply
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
    "nectar": lambda a, b, first: {
        "prompt": "\n\nHuman: Why?\n\nAssistant: ",
        "answers": [
            {"answer": a, "model": "m1", "rank": 2.0 - first},
            {"answer": b, "model": "m2", "rank": 1.0 + first},
        ],
    },
    "distilabel": lambda a, b, first: {"instruction": "Why?", "generations": [a, b], "ratings": [1 + 4 * first, 3]},
    "rewardbench": lambda *_: {"prompt": "Why?", "rejected": ["bad"], "chosen": ["good"]},
    "ms-swift": lambda *_: {"rejected_response": "bad", "messages": [*ASK, bot("good")]},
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
        {"query": "Why?", "response": "good", "rejected_response": "bad"},
        {"messages": [*ASK, bot("good")], "rejected_messages": [*ASK, bot("bad")]},
        {"messages": [*ASK, bot("good")], "rejected_response": [bot("bad")]},
        {"conversation": [{"human": "Why?", "assistant": "good"}], "rejected_response": "bad"},
        {"question": "Why?", "correct_answer": "good", "incorrect_answer": "bad"},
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
    assert verdicts(path) == ["good>bad", "good>"]
    assert verdicts.votes[0].prompt == [user("Hi"), bot("Hello"), *ASK]
    assert list(verdicts.tally.places.values()) == [[f"{path}:3"]]


def test_our_record_round_trips_with_raw_text():
    vote = Comparison("It was", (Reply(" good", "m1"), Reply(" bad"), Reply(" so")), (1, 2, 2), "m", "7", 0.5, 1, [1])
    assert list(read_comparisons([to_json(vote)])) == list(read_comparisons([vote])) == [vote]


@pytest.mark.parametrize(("ranks", "message"), [([0, 1], "from 1"), ([1], "each of"), (None, "rlhf label")])
def test_our_record_needs_sound_ranks(ranks, message):
    with pytest.raises(UserError, match=message):
        list(read_comparisons([{"prompt": "p", "replies": ["a", "b"], "ranks": ranks}]))


def test_a_vote_on_an_empty_reply_is_kept_and_one_on_identical_replies_counts_only_for_ratings(verdicts):
    replies = (["a", "b"], ["a", "a"], ["a", " "], ["", "b", "c"], ["", " "])
    rows = [{"prompt": ASK, "replies": texts, "ranks": [1, 2, 3][: len(texts)]} for texts in replies]
    assert verdicts(rows) == ["a>b", "a>", ">b>c"]
    assert (verdicts.tally.dropped, verdicts.tally.shortened) == ({"identical replies": 2}, 0)
    assert len(list(read_comparisons(rows, keep_all=True))) == 5


def test_null_is_a_missing_reply_and_not_an_empty_one(verdicts):
    rows = [
        {"prompt": ASK, "replies": texts, "ranks": [1, 2, 3][: len(texts)]} for texts in (["a", None], ["a", None, "c"])
    ]
    assert verdicts(rows) == ["a>c"] and verdicts.votes[0].ranks == (1, 2)
    assert (verdicts.tally.dropped, verdicts.tally.shortened) == ({"missing reply": 1}, 1)
    assert next(read_candidates(rows)).replies == (Reply("a"),)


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


ARENA_55K = r"""id,model_a,model_b,prompt,response_a,response_b,winner_model_a,winner_model_b,winner_tie
1,m1,m2,"[""Caf\u00e9?""]","[""bad""]","[""and\/or\ngood""]",0,1,0
2,m1,m2,"[""Why?""]","[""x""]","[""y""]",0,0,1
3,m1,m2,"[""Hi"",""How?""]","[""Hello"",""good""]","[""Hello"",""bad""]",1,0,0
4,m1,m2,"[""Hi"",""How?""]","[""Hello"",""x""]","[""Hey"",""y""]",1,0,0
5,m1,m2,"[""When?""]",[null],"[""y""]",0,1,0
6,m1,m2,"[""Who?""]","[""x""]","[""y""]",0,0,0
"""


def test_arena_55k_cells_are_decoded(save, verdicts):
    path = save("train.csv", ARENA_55K)
    assert verdicts(path) == ["and/or\ngood>bad", "x=y", "good>bad"]
    assert [vote.prompt for vote in verdicts.votes] == [[user("Café?")], ASK, [user("Hi"), bot("Hello"), user("How?")]]
    assert [reply.model for reply in verdicts.votes[0].replies] == ["m1", "m2"]
    assert list(verdicts.tally.dropped) == [
        "the conversations differ before the last reply",
        "missing reply",
        "no vote",
    ]
    assert verdicts(path, winner="winner_model_a", winner_values=[1, 0])[0] == "and/or\ngood>bad"
    assert [prompt[0]["content"] for prompt in read_prompts(path)] == ["Café?", "Why?", "Hi", "When?", "Who?"]
    assert next(read_demonstrations({"path": path, "reply": "response_a"})) == Demonstration([user("Café?")], "bad")


def test_a_reply_that_is_a_json_list_stays_text(save, verdicts):
    for header, vote in (("response_a,response_b,winner", ",A"), ("chosen,rejected", "")):
        assert verdicts(save("v.csv", f'prompt,{header}\nList?,"[""x""]","[""y""]"{vote}\n')) == ['["x"]>["y"]']


def test_a_transcript_as_the_prompt_is_separate_turns(save, verdicts):
    transcript, turns = (
        "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant: ",
        [user("Hi"), bot("Hello"), *ASK],
    )
    path = save("nectar.jsonl", [LAYOUTS["nectar"](*ORDERS[0]) | {"prompt": transcript}])
    assert verdicts(path) == ["good>bad"] and verdicts.votes[0].prompt == turns
    verdicts(path, replies=["answers.0.answer", "answers.1.answer"], ranks=["answers.0.rank", "answers.1.rank"])
    (demonstration,) = read_demonstrations([{"prompt": transcript, "completion": "So."}])
    assert demonstration.prompt == [user("Hi"), bot("Hello") | {"weight": 0}, *ASK]
    assert verdicts.votes[0].prompt == turns
    assert list(read_prompts(path, chat=False)) == [transcript]
    quoted = "Human: Hi\n\nAssistant: Hello\n\nWas that polite?"
    assert list(read_prompts([quoted])) == [[user(quoted)]]


def test_lists_of_chosen_and_rejected(save, verdicts):
    row = {"id": "7", "prompt": "Why?", "chosen": ["a", "b"], "rejected": ["x", "y", "z"], "num_correct": 2}
    table = f'prompt,chosen,rejected,num_correct\nWhy?,"{row["chosen"]}","{row["rejected"]}",2\n'
    assert verdicts([row]) == verdicts(save("v.csv", table)) == ["a=b>x=y=z"]
    with pytest.raises(UserError, match="no commas"):
        verdicts(save("v.csv", table.replace("', '", "' '")))


def test_right_and_wrong_answers_several_to_a_cell(save, verdicts):
    rows = "Why?,a,a; b;,x;y\nHow?,a,a; b,b; x\nWho?,a,a,\n"
    truthful = save("v.csv", f"Question,Best Answer,Correct Answers,Incorrect Answers\n{rows}")
    assert verdicts(truthful) == ["a=b>x=y", "a>x"]
    assert verdicts.tally.dropped == {"no wrong answer": 1}
    assert verdicts(truthful, chosen="Best Answer") == ["a>x=y", "a>b=x"]
    assert verdicts([{"question": "Why?", "correct_answers": ["a; b"], "incorrect_answers": ["x"]}]) == ["a; b>x"]
    own = save("own.csv", 'Frage,Richtig,Falsch\nWhy?,"a\nb",x\n')
    assert verdicts(own, prompt="Frage", chosen="Richtig", rejected="Falsch", separator="\\n") == ["a=b>x"]


def test_what_separates_answers_is_never_guessed(save, verdicts):
    path = save("v.csv", "Question,Right answers,Wrong answers\nWhy?,a; b,x\n")
    with pytest.raises(UserError, match=r"v\.csv:2: .*--separator"):
        verdicts(path)
    assert verdicts(path, separator=";") == ["a=b>x"]
    assert verdicts(path, chosen="Right answers", rejected="Wrong answers") == ["a; b>x"]


def test_six_pairwise_votes_on_four_replies(verdicts):
    row = {f"prediction {n}": text for n, text in enumerate("wxyz", 1)}
    row |= {"question": "Why?", "passages": [["Rain", "It fell.", "Hard."]], "preference": [1, 2, 0, 2, 1, 2]}
    assert verdicts([row]) == ["w>x", "y>w", "w=z", "y>x", "x>z", "z>y"]
    assert verdicts.votes[0].prompt == [user("Why?\n\nRain\nIt fell. Hard.")]
    assert list(read_prompts([row])) == [verdicts.votes[0].prompt]
    with pytest.raises(UserError, match=r"data\[1\]: there are 6 pairs"):
        verdicts([row, row | {"preference": [1, 2]}])


def test_chat_true_makes_our_records_string_a_question(save):
    path = save("v.jsonl", [{"prompt": "Why?", "replies": [" good", " bad"], "ranks": [1, 2]}])
    assert list(read_comparisons(path)) == [Comparison("Why?", (Reply(" good"), Reply(" bad")), (1, 2))]
    asked = {"path": path, "chat": True}
    assert list(read_comparisons(asked)) == [Comparison(ASK, (Reply("good"), Reply("bad")), (1, 2))]
    assert list(read_prompts(asked)) == [next(read_candidates(asked)).prompt] == [ASK]


def test_following_the_advice_on_chat_mends_a_recipe(save):
    from rlhf.recipe.loading import load_recipe
    from rlhf.rewards.checks import check_prompt_kind

    save("v.jsonl", [{"prompt": "Why?", "replies": ["good", "bad"], "ranks": [1, 2]}])

    def check(data, *overrides):
        section = load_recipe(save("r.yaml", f"model: m\nreward: {{data: {data}}}"), list(overrides)).stages["reward"]
        (vote,) = read_comparisons(section.data, chat=section.config.chat)
        check_prompt_kind("the reward model", vote.prompt == ASK, True)

    for data in ("v.jsonl", "{path: v.jsonl}"):
        with pytest.raises(UserError, match=r"reward model is trained on, as in \{path: FILE, chat: true\}"):
            check(data)
    check("{path: v.jsonl, chat: true}")
    check("v.jsonl", "--reward.data.chat", "true")
