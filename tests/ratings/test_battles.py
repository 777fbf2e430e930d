import json

import pytest

from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.ratings.read import read_votes
from rlhf.ratings.votes import LOSS, TIE, WIN

RESULTS = [("sft", "ppo", WIN), ("sft", "ppo", LOSS), ("sft", "ppo", TIE)]


@pytest.fixture
def read(tmp_path):
    def read(text, tally=None, name="log.csv", **settings):
        (tmp_path / name).write_text(text)
        return list(read_votes(DataSource(str(tmp_path / name), **settings), tally))

    return read


def log(header, winners):
    return "\n".join([f"{header},winner", *(f"sft,ppo,{winner}" for winner in winners.split(","))])


@pytest.mark.parametrize(
    ("header", "winners", "settings"),
    [
        ("model_a,model_b", "model_a,model_b,tie (bothbad)", {}),
        ("Model A,Model B", "A, b ,Draw", {}),
        ("model_a,model_b", "left,right,both_bad", {}),
        ("left,right", "left,right,tie", {}),
        ("model_a,model_b", "sft,ppo,tie", {}),
        ("model_1,model_2", "1,2.0,tie", {"winner_values": [1, 2]}),
        ("model_0,model_1", "model_0,model_1,tie", {}),
        ("model_a,model_b", "1,-1,0", {"winner_values": [1, -1, 0]}),
        ("model_a,model_b", "1,0,0.5", {"winner_values": ["1", "0", "0.5"]}),
        ("home,away", "home,away,tie", {"models": ["home", "away"]}),
    ],
)
def test_spellings_of_the_winner(read, header, winners, settings):
    assert [vote[:3] for vote in read(log(header, winners), **settings)] == RESULTS


def test_columns_named_backwards_keep_their_meaning(read):
    votes = read(log("model_a,model_b", "a,b"), models=["model_b", "model_a"])
    assert [vote[:3] for vote in votes] == [("ppo", "sft", LOSS), ("ppo", "sft", WIN)]


def test_a_winner_and_a_loser_column(read):
    assert [vote[:3] for vote in read("loser,winner\nsft,ppo")] == [("ppo", "sft", WIN)]


def test_the_winners_values_say_which_columns_hold_the_names(read):
    text = "model_x,model_y,winner,left,right\n7,8,{},sft,ppo\n7,8,tie,sft,ppo"
    assert read(text.format("right"))[0][:3] == ("sft", "ppo", LOSS)
    assert read(text.format("model_y"))[0][:3] == ("7", "8", LOSS)
    with pytest.raises(UserError, match="Choose with --models"):
        read(text.format("tie"))


@pytest.mark.parametrize(
    ("header", "winners"),
    [("model_a,model_b", "1,2,0"), ("model_1,model_2", "1,1,2,2,0"), ("model_0,model_1", "1,1"), ("left,right", "1,2")],
)
@pytest.mark.parametrize("skip", [False, True])
def test_bare_digits_are_never_guessed(read, header, winners, skip):
    with pytest.raises(UserError, match=r"log.csv:2: cannot tell .* '1'.*\n.*--winner-values"):
        read(log(header, winners), skip_malformed=skip)


def test_models_called_a_and_b(read):
    text = "model_a,model_b,winner\nB,A,A\nA,B,A\n"
    with pytest.raises(UserError, match="--winner-values"):
        read(text)
    assert read(text, winner_values=["A", "B"])[0][:3] == ("B", "A", WIN)


def test_every_row_is_accounted_for(read):
    text = log("left,right", "left,right,,lfet") + "\nsft,sft,left\nsft,,left"
    with pytest.raises(UserError, match=r"log.csv:7: 'right' is '', not a model's name"):
        read(text)
    with pytest.raises(UserError, match=r"log.csv:5: cannot tell .* 'lfet'"):
        read(log("left,right", "left,right,,lfet"))
    tally = Tally()
    assert len(read(text, tally, skip_malformed=True)) == tally.kept == 2
    assert (tally.read, tally.dropped) == (6, {"no vote": 1, "malformed": 2, "a model against itself": 1})


def test_prompts_weights_and_several_winner_columns(read):
    text = "topic,left,right,v1,v2,weight\nTides,sft,ppo,left,tie,2\ntides ,sft,ppo,right,,1\nMoss,sft,ppo,left,,"
    votes = read(text, winner=["v1", "v2"], prompt="topic")
    assert [(vote.score, vote.weight) for vote in votes] == [(WIN, 2), (TIE, 2), (LOSS, 1), (WIN, 1)]
    assert votes[0].prompt == votes[1].prompt == votes[2].prompt != votes[3].prompt


def test_an_arena_log_keeps_battles_of_several_turns(read):
    def battle(number, question):
        turns = [{"role": role, "content": f"{question} {n}"} for n, role in enumerate(["user", "assistant"] * 2)]
        other = [turns[0], {"role": "assistant", "content": "Another reply."}, *turns[2:]]
        names = {"question_id": number, "model_a": "sft", "model_b": "ppo", "winner": "model_b"}
        return json.dumps(names | {"conversation_a": turns, "conversation_b": other})

    votes = read("\n".join(map(battle, range(3), ["Tides?", "Tides?", "Moss?"])), name="arena.jsonl")
    assert [vote[:3] for vote in votes] == [("sft", "ppo", LOSS)] * 3
    assert votes[0].prompt == votes[1].prompt != votes[2].prompt


def test_a_vote_on_an_empty_reply_counts(read):
    record = {"prompt": "p", "replies": [{"text": "", "model": "sft"}, {"text": "x", "model": "ppo"}], "ranks": [2, 1]}
    assert read(json.dumps(record), name="votes.jsonl")[0][:3] == ("sft", "ppo", LOSS)


def test_comparisons_without_models_say_what_is_missing(read):
    with pytest.raises(UserError, match=r"votes.jsonl: no vote is between two named models.*1 dropped: no model names"):
        read(json.dumps({"prompt": "p", "chosen": "x", "rejected": "y"}), name="votes.jsonl")
