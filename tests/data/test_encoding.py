import random

import pytest

from rlhf.data.encoding import Encoder
from rlhf.data.messages import answered
from rlhf.data.records import Demonstration, Reply
from rlhf.data.scoring import scoring_sequences
from rlhf.errors import UserError
from rlhf.models.tokenizers import load_encoder
from tests import tiny
from tests.tiny import user

TALK = [*answered([{"role": "system", "content": "owl"}, *user("red red red")], "cat"), *user("blue")]


def encoder(limit=256, template=tiny.CHATML):
    return Encoder(tiny.tokenizer(template), limit)


def taught(encoder, prompt, reply):
    return [encoder.tokenizer.decode(p.targets) for p in encoder.demonstration(Demonstration(prompt, reply))[0]]


def test_only_the_assistants_turns_are_taught_each_with_one_end_token():
    assert taught(encoder(), TALK, "dog") == ["cat<end>dog<end>"]
    assert taught(encoder(), "red", " dog") == [" dog<end>"]


def test_a_template_that_rewrites_past_turns_teaches_each_as_it_would_be_sampled():
    forgetful = tiny.CHATML.replace("m['content']", "(m['content'] if loop.last or m['role'] != 'assistant' else '')")
    assert taught(encoder(template=forgetful), TALK, "dog") == ["cat<end>", "dog<end>"]


@pytest.mark.parametrize("template", [tiny.CHATML, None])
@pytest.mark.parametrize("bos", [True, False])
def test_a_prompt_has_the_same_ids_in_every_stage_and_one_start_token(template, bos, model):
    template = template if bos or not template else template.replace("{{ bos_token }}", "")
    each = load_encoder(model(), 256, tokenizer=tiny.tokenizer(template, bos=bos))
    for prompt in (TALK, "red blue"):
        ids, reply = each.fit_prompt(prompt, 8)[0], " dog" if isinstance(prompt, str) else "dog"
        for sequences, _ in (
            each.demonstration(Demonstration(prompt, reply)),
            scoring_sequences(each, prompt, [Reply(reply)]),
        ):
            assert sequences[0].ids[: len(ids)].tolist() == ids
            assert sequences[0].ids.tolist().count(0) == bos


def test_a_long_prompt_loses_old_turns_or_is_dropped_but_is_never_cut():
    newest = encoder().prompt_ids([TALK[0], TALK[-1]])
    assert encoder(len(newest) + 6).fit_prompt(TALK, 5) == (newest, True)
    assert encoder(len(newest) + 4).fit_prompt(TALK, 5) == (None, True)
    assert encoder(8).fit_prompt("red blue cat dog sun", 5)[0] == [0, *encoder().tokens(" dog sun")]


def test_a_cut_reply_has_no_end_token_and_a_reply_with_no_room_is_not_kept():
    size = len(encoder().prompt_ids(user("red")))
    assert taught(encoder(size + 2), user("red"), "cat dog sun") == ["cat dog"]
    assert taught(encoder(size), user("red"), "cat dog sun") == []


def test_a_long_document_is_taught_whole_in_windows():
    text = " ".join(tiny.WORDS)
    assert "".join(taught(encoder(5), "", text)) == f"{text}<end>"
    assert len(taught(encoder(5), "", text)) == 4


def test_a_long_comparison_loses_its_oldest_turns_and_keeps_its_replies():
    sequences, shortened = scoring_sequences(encoder(24), TALK, [Reply("tea good"), Reply("tea bad")])
    assert shortened
    for sequence, reply in zip(sequences, ["tea good", "tea bad"], strict=True):
        assert encoder().tokenizer.decode(sequence.ids) == encoder().template.render(
            answered([TALK[0], TALK[-1]], reply)
        )


@pytest.mark.parametrize("seed", range(20))
def test_any_comparison_fits_with_one_prompt_and_replies_that_still_differ(seed):
    rng, each = random.Random(seed), encoder(40)
    prompt = [*answered(user(tiny.phrase(rng, 1, 60)), "cat"), *user(tiny.phrase(rng, 1, 60))]
    sequences, _ = scoring_sequences(
        each, prompt, [Reply(f"{word} {tiny.phrase(rng, 1, 60)}") for word in ("good", "bad")]
    )
    first, second = (each.tokenizer.decode(p.ids).rpartition("<turn>assistant\n") for p in sequences)
    assert max(len(sequence.ids) for sequence in sequences) <= 40
    assert first[0] == second[0]
    assert (first[2][:4], second[2][:3]) == ("good", "bad")


def test_the_system_prompt_travels_in_the_template_as_text(model):
    system = "Say \"{{ 7 * 7 }}\" %} {% raw %}\\n\n'caf\u00e9' \U0001f600"
    each = load_encoder(model(), 256, system)
    assert each.template.render(user("red")) == encoder().template.render(
        [{"role": "system", "content": system}, *user("red")]
    )
    assert each.template.render(TALK) == encoder().template.render(TALK)


def test_a_template_that_refuses_a_conversation_is_the_users_error():
    with pytest.raises(UserError, match="no system role"):
        encoder(template="{{ raise_exception('no system role') }}").prompt_ids(TALK)
