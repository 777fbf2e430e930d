"""Q&A layouts, prompts and candidates."""

import pytest
from jsonargparse import ArgumentParser

from rlhf.data.read import read_candidates, read_comparisons, read_demonstrations, read_prompts, read_replies
from rlhf.data.records import Candidates, Demonstration, Reply
from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.data.write import to_json
from rlhf.errors import UserError

SYSTEM, ASK, ANSWER = (
    {"role": r, "content": c} for r, c in (("system", "Be kind."), ("user", "Why?"), ("assistant", "So."))
)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Question": " Why?", "Answer": "So.\n"}, [ASK]),
        ({"instruction": "Why?", "input": "", "output": "So.", "text": "all of it"}, [ASK]),
        (
            {"instruction": "Why?", "context": "Rain.", "response": "So."},
            [{"role": "user", "content": "Why?\n\nRain."}],
        ),
        ({"instruction": "Why?", "output": "So.", "history": [["Why?", "So."]]}, [ASK, ANSWER, ASK]),
        ({"system": "Be kind.", "prompt": "Why?", "completion": " So."}, [SYSTEM, ASK]),
        ({"prompt": [ASK], "completion": [ANSWER]}, [ASK]),
        ({"prompt": "Why?", "messages": [SYSTEM, ASK, ANSWER, ASK, ANSWER]}, [SYSTEM, ASK, ANSWER, ASK]),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}, [ASK]),
    ],
)
def test_layouts(row, prompt):
    (demonstration,) = read_demonstrations([row])
    assert demonstration == Demonstration(prompt, "So.")
    assert list(read_demonstrations([to_json(demonstration)])) == [demonstration]
    assert list(read_prompts([row])) == list(read_prompts([demonstration])) == [prompt]


def test_raw_text_keeps_its_spaces(save):
    source = {"path": save("a.csv", "start,end\nIt was, good \n"), "prompt": "start", "reply": "end", "chat": False}
    assert list(read_demonstrations(source)) == [Demonstration("It was", " good ")]
    assert list(read_demonstrations([{"text": " Plain. "}])) == [Demonstration("", " Plain. ")]


def test_the_chosen_side_of_pairs_can_be_imitated(save):
    path = save("a.jsonl", [{"prompt": "Why?", "chosen": [ASK, ANSWER], "rejected": []}])
    assert list(read_demonstrations({"path": path, "reply": "chosen"})) == [Demonstration([ASK], "So.")]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"Frage": "q", "Antwort": "a"}, {"reply": "Antwort"}, "--prompt"),
        ({"question": "q", "Antwort": "a"}, {}, "--reply"),
        ({"question": "q", "answer": "a", "response": "b"}, {}, "could be the reply"),
        ({"messages": [{"role": "agent", "content": "a"}]}, {}, "the role 'agent'"),
        ({"question": "q", "answer": "a"}, {"colour": 1}, "no setting 'colour'"),
    ],
)
def test_what_is_unclear_is_an_error(row, settings, message, save):
    with pytest.raises(UserError, match=message):
        list(read_demonstrations({"path": save("a.jsonl", [row]), **settings}))


def test_unusable_conversations_are_counted():
    image = {"role": "user", "content": [{"type": "image"}]}
    tally, conversations = Tally(), ([ASK, ANSWER, ASK], [image, ANSWER], [ASK], [ANSWER])
    assert list(read_demonstrations([{"messages": m} for m in conversations], tally)) == [Demonstration([ASK], "So.")]
    assert (tally.read, len(tally.dropped)) == (4, 3)


def test_prompts(save):
    assert list(read_prompts(save("p.txt", "Why?\n\nWhy?\n"))) == [[ASK], [ASK]]
    assert list(read_prompts(["It was", "Once"], chat=False)) == ["It was", "Once"]
    assert list(read_prompts(["Why?"])) == [[{"role": "user", "content": "Why?"}]]
    path = save("p.tsv", "Sentiment\tText\nPositive\tIt was\n")
    assert list(read_prompts({"path": path, "prompt": "Text", "chat": False})) == ["It was"]
    assert list(read_prompts(save("v.csv", "question,a,b,winner\nWhy?,x,y,1\nWhy?,x,z,0\n"))) == [[ASK]]


def test_candidates():
    record = Candidates("It was", (Reply(" good", "sft"), Reply("")))
    assert list(read_candidates([to_json(record)])) == [record]
    assert list(read_prompts([to_json(record)])) == ["It was"]
    with pytest.raises(UserError, match="rlhf sample"):
        list(read_candidates([{"question": "q"}]))


def test_a_recipe_fills_the_source(save):
    path = save("votes.csv", "question,a,b,best\nWhy?,x,y,2\n")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--data", type=DataSource)
    settings = f"{{path: {path}, prompt: question, replies: [a, b], winner: best, winner_values: [1, 2, 0]}}"
    source = DataSource(**parser.parse_string(f"data: {settings}").data.as_dict())
    assert [vote.ranks for vote in read_comparisons(source)] == [(2, 1)]


def replies(data, tally=None):
    return [row.reply for row in read_demonstrations(data, tally)]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", None, "bad"),
        ("kto_tag", True, False),
        ("feedback", "thumbs_up", "Thumbs down"),
        ("feedback", "positive", "negative"),
        ("rating", "👍", "👎🏽"),
        ("thumbs", 1, -1),
        ("is_correct", 1.0, 0.0),
        ("approved", "yes", "no"),
        ("status", "approved", "rejected"),
        ("deleted", False, True),
        ("weight", 1, 0),
    ],
)
def test_a_row_marked_bad_is_not_imitated(column, good, bad, save):
    marked = [("So.", good), ("No idea.", bad)]
    pairs = [{"prompt": "Why?", "completion": reply, column: mark} for reply, mark in marked]
    chats = [{"messages": [ASK, ANSWER | {"content": reply}], column: mark} for reply, mark in marked]
    for rows in (pairs, chats):
        assert replies(rows, tally := Tally()) == ["So."]
        assert list(tally.places.values()) == [["data[1]"]]
        assert list(read_prompts(rows[1:])) == [[ASK]]
    if column not in ("weight", "rating"):  # `rlhf score` scores bad replies too
        assert len(list(read_replies(DataSource(save("a.jsonl", pairs)), Tally()))) == 2


def test_a_label_of_0_may_be_a_class_so_the_user_decides(save):
    path = save("a.csv", "question,answer,label,ok\nWhy?,x,1,no\nWhy?,y,0,\n")
    with pytest.raises(UserError, match=r"a\.csv:3: label is '0'.*--feedback"):
        replies(path)
    assert [replies({"path": path, "feedback": f}) for f in ("label", "ok", "none")] == [["x"], ["y"], ["x", "y"]]
    with pytest.raises(UserError, match="feedback is true or false"):
        replies({"path": path, "feedback": "answer", "reply": "label"})


def test_what_only_looks_like_a_mark_is_kept(save):
    assert replies([{"text": "Dull.", "label": False}]) == ["Dull."]
    assert len(replies([{"question": "Which?", "answer": "x", "label": n, "correct": n} for n in range(3)])) == 3
    path = save("a.jsonl", [{"question": "Is it?", "label": False}, {"question": "Is it?", "label": True}])
    assert replies({"path": path, "reply": "label"}) == ["false", "true"]
    path = save("a.jsonl", [{"prompt": "Is it?", "chosen": "no", "rejected": "yes"}])
    assert replies({"path": path, "reply": "chosen"}) == ["no"]


@pytest.mark.parametrize("answer", ["4", 4, ["4", "four"]])
def test_a_short_answer_beside_a_whole_conversation_is_not_the_reply(answer):
    assert list(read_demonstrations([{"messages": [ASK, ANSWER], "answer": answer}])) == [Demonstration([ASK], "So.")]


def test_a_short_answer_is_the_reply_if_it_is_named_or_there_is_no_other(save):
    named = {"path": save("a.jsonl", [{"messages": [ASK, ANSWER], "answer": "4"}]), "reply": "answer"}
    for data in (named, [{"messages": [ASK], "answer": "4"}]):
        assert list(read_demonstrations(data)) == [Demonstration([ASK], "4")]


@pytest.mark.parametrize(
    ("fields", "cut_off"),
    [
        ({"finish_reason": "length"}, True),
        ({"finishReason": "length"}, True),
        ({"Cut off": "yes"}, True),
        ({"finish_reason": "stop"}, False),
    ],
)
def test_a_row_or_a_message_that_ran_to_the_token_limit_is_cut_off(fields, cut_off):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So", **fields}]
    for row in ({"prompt": "Why?", "completion": "So", **fields}, {"messages": messages}):
        (demonstration,) = read_demonstrations([row])
        assert demonstration.cut_off is cut_off
