"""Every template that trl ships, against transformers' own `apply_chat_template`."""

import functools
import json
import re

import pytest
from jinja2 import TemplateError

from rlhf.config import SharedConfig
from rlhf.data.records import Demonstration, Reply
from rlhf.data.row import Malformed, Unusable
from rlhf.data.scoring import scoring_sequences
from rlhf.errors import UserError
from rlhf.models.tokenizers import encoder_for, load_encoder
from tests import templates, tiny
from tests.tiny import user

ARGUMENT = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": ARGUMENT}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "double", "arguments": {"a": 7319}}}
SYSTEM = {"role": "system", "content": "SYSTEM"}
ASKED = [{"role": "user", "content": "QUESTION1", "tools": TOOLS}]
CALLED = [*ASKED, Reply("", tool_calls=(CALL,)).message]
CALLED += [{"role": "tool", "name": "double", "tool_call_id": "abcdefghi", "content": "RESULT"}]
TALK = [*user("QUESTION1"), Reply("ANSWER1").message, *user("QUESTION2"), Reply("MASKED").message | {"weight": 0}]

# The prompt, the reply, and the words that must get loss once each. No other word in capitals may get any.
CONVERSATIONS = {
    "plain": (user("QUESTION1"), Reply("ANSWER1"), ["ANSWER1"]),
    "system": ([SYSTEM, *user("QUESTION1")], Reply("ANSWER1"), ["ANSWER1"]),
    "multi-turn": ([*TALK, *user("QUESTION3")], Reply("ANSWER2"), ["ANSWER1", "ANSWER2"]),
    "reasoning": (user("QUESTION1"), Reply("ANSWER1", reasoning="THOUGHT"), ["THOUGHT", "ANSWER1"]),
    "call": (ASKED, Reply("", tool_calls=(CALL,)), ["7319"]),
    "result": (CALLED, Reply("ANSWER1"), ["7319", "ANSWER1"]),
}
WORDS = r"QUESTION\d|ANSWER\d|SYSTEM(?!_)|MASKED|THOUGHT|RESULT(?!S)|7319"
encoder_of = functools.lru_cache(2)(templates.encoder)


def stock(words, messages, **options):
    """As a user would call it. DeepSeek's templates take a call's arguments only as a string."""
    tools, plain = messages[0].get("tools"), [{k: v for k, v in each.items() if k != "tools"} for each in messages]
    try:
        return words.apply_chat_template(plain, tools=tools, **options)["input_ids"]
    except TypeError:
        call = CALL | {"function": {"name": "double", "arguments": '{"a": 7319}'}}
        plain = [each | {"tool_calls": [call]} if "tool_calls" in each else each for each in plain]
        return words.apply_chat_template(plain, tools=tools, **options)["input_ids"]


def prints(words, messages, *wanted):
    try:
        text = words.decode(stock(words, messages))
    except TemplateError:
        return False
    return all(each in text for each in wanted)


@pytest.mark.parametrize("name", templates.NAMES)
def test_ids_are_the_templates_and_only_the_assistant_gets_loss(name):
    encoder = encoder_of(name)
    words = encoder.tokenizer
    for kind, (prompt, reply, learnt) in CONVERSATIONS.items():
        whole = [*prompt, reply.message]
        try:
            encoder.template.check(whole)
        except (Malformed, Unusable):
            assert kind in ("system", "call", "result")
            assert not prints(words, whole, *re.findall(WORDS, str(whole))), kind
            continue
        opening = stock(words, prompt, add_generation_prompt=True)
        assert encoder.prompt_ids(prompt) == opening, kind
        sequences, _ = encoder.demonstration(Demonstration.of(prompt, reply))
        if any("reasoning" in remark for remark in encoder.remarks(prompt, [reply])):
            assert not prints(words, whole, "THOUGHT")
            learnt = learnt[1:]
        taught = "".join(words.decode(sequence.targets) for sequence in sequences)
        assert re.findall(WORDS, taught) == learnt, kind
        assert taught.count("</think>") <= len(learnt) and sequences[-1].targets[-1] in encoder.end_ids, kind

        ours, theirs = encoder.turn(prompt, reply), stock(words, whole)
        text, start = words.decode(ours.ids), ours.output_positions[0] + 1
        if theirs[: len(opening)] == opening and (not reply.reasoning or "THOUGHT" in words.decode(theirs)):
            assert ours.ids[:-1].tolist() == theirs[: len(ours.ids) - 1], kind  # GLM's print no end token
        if not reply.reasoning:
            assert ours.ids[:start].tolist() == opening, kind
        if words.decode(opening).rstrip().endswith("<think>"):
            assert text[len(words.decode(opening)) :].count("</think>") == 1, kind


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_taught_reply_is_parsed_back_and_spelled_markers_stay_text(name):
    encoder = encoder_of(name)
    spelled = "Type " + " ".join(encoder.template.control_tokens) + " there."
    for prompt, reply in [
        (user("red"), Reply("Four.")),
        (user(spelled), Reply(spelled)),
        *[c[:2] for c in CONVERSATIONS.values()][3:5],
    ]:
        if reply.tool_calls and not (encoder.template.renders_tool_calls and encoder.parser.response_template):
            continue
        sequence = encoder.turn(prompt, reply)
        *tokens, stop = sequence.targets.tolist()
        opening = encoder.prompt_ids(prompt)
        if sequence.output_positions[0] + 1 != len(opening):
            continue  # the prompt has closed the thought, so the sampler cannot draw this
        parsed = encoder.parser.parse(prompt, opening, tokens, stop)
        assert parsed.text == reply.text
        assert [call["function"] for call in parsed.tool_calls] == [call["function"] for call in reply.tool_calls]
        assert parsed.reasoning == reply.reasoning or (not parsed.reasoning and any(encoder.remarks(prompt, [reply])))

    def markers(question, answer):
        return [at for at in encoder.turn(user(question), Reply(answer)).ids if at in encoder.parser.control_ids]

    assert markers(spelled, spelled) == markers("red", "Four.")


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_reward_model_reads_the_policys_prompt_and_is_read_at_the_last_token_of_the_reply(name, model):
    words, config = templates.tokenizer(name), SharedConfig(max_length=1 << 14)
    policy, scorer = (encoder_for(model(), config, words, generates=writes) for writes in (True, False))
    scorer.max_length = 1 << 14
    for kind, (prompt, reply, _) in CONVERSATIONS.items():
        (sequence,), _ = scoring_sequences(scorer, prompt, [reply])
        text = words.decode(sequence.ids[: sequence.output_positions[0] + 1])
        assert ("7319" in text[-200:] if reply.tool_calls else text.endswith(reply.text)) and "THOUGHT" not in text, (
            kind
        )
        try:
            policy.template.check([*prompt, reply.message])
        except (Malformed, Unusable):
            assert all(word in text for word in re.findall(WORDS, str(prompt))), kind
            continue
        assert text.startswith(words.decode(policy.prompt_ids(prompt))), kind
        assert sequence.ids.tolist() == stock(scorer.tokenizer, [*prompt, reply.message]), kind


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "smollm3", "glm4moe", "glm5", "gemma4_v10"]
)
@pytest.mark.parametrize("thinking", [True, False])
def test_chat_template_kwargs_are_the_templates_own_and_can_be_overridden(name, thinking, model):
    plain, options = templates.tokenizer(name), {"enable_thinking": thinking}
    encoder = load_encoder(model(), 256, tokenizer=plain, options=options)
    ask = functools.partial(stock, messages=user("red"), add_generation_prompt=True)
    assert encoder.prompt_ids(user("red")) == ask(plain, **options) != ask(plain, enable_thinking=not thinking)
    assert ask(encoder.tokenizer, enable_thinking=not thinking) == ask(plain, enable_thinking=not thinking)
    reply = Reply("Four.", reasoning="Two and two.")
    sequence = encoder.turn(user("red"), reply)
    assert sequence.ids[: sequence.output_positions[0] + 1].tolist() == ask(plain, **options)
    parsed = encoder.parser.parse(user("red"), ask(plain, **options), sequence.targets[:-1].tolist())
    assert parsed == (reply if thinking else Reply("Four."))
    assert any(encoder.remarks(user("red"), [reply])) != thinking


@pytest.mark.parametrize("template", ["{{ raise_exception('only images') }}", "{{ messages[0].content }}", "{% if %}"])
def test_a_template_that_cannot_be_served_is_refused_by_name(template, model):
    with pytest.raises(UserError, match=f"the chat template of {model()} cannot be used"):
        load_encoder(model(), 256, tokenizer=tiny.tokenizer(template))


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    folder = tiny.save_model(tmp_path, words=tiny.tokenizer(None))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    assert load_encoder(folder, 256).prompt_ids(user("red")) == stock(
        tiny.tokenizer(), user("red"), add_generation_prompt=True
    )
