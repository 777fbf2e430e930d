import pytest

from rlhf.config import Split
from rlhf.data.splits import prefix_keys, split_rows
from rlhf.data.tally import Tally


def first_key(prompt):
    return prefix_keys(prompt)[0]


def test_a_prompt_is_placed_by_its_first_user_turn_however_it_is_typed():
    turns = [("system", "Be kind."), ("user", "  how DO\ni pay\uff1f"), ("assistant", "By card."), ("user", "Why?")]
    assert first_key([{"role": role, "content": text} for role, text in turns]) == first_key("How do I pay?")
    assert first_key("How do I pay?") != first_key("How do I play?")


def test_split_fractions_are_as_asked_and_stable_as_data_grows():
    prompts, split = [f"question {n}" for n in range(5000)], Split(validation=0.1, test=0.2)
    few, many = (split_rows(rows, first_key, split, (), Tally()) for rows in (prompts[:500], prompts[::-1]))
    assert [len(rows) / 5000 for rows in vars(many).values()] == pytest.approx([0.7, 0.1, 0.2], abs=0.02)
    assert all(set(rows) <= set(vars(many)[name]) for name, rows in vars(few).items())


def test_prompts_that_a_stage_is_judged_on_are_dropped_and_counted():
    tally = Tally(read=2)
    splits = split_rows(["a", "b"], first_key, Split(0, 0), {first_key("A")}, tally)
    assert (splits.train, tally.kept) == (["b"], 1)
