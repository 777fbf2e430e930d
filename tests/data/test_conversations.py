"""Reasoning, tools, masked turns and spelled tokens, from a user's rows to the tokens that get loss."""

import json

import pytest
import transformers

from rlhf import (
    DPOTrainer,
    PPOConfig,
    PPOTrainer,
    RewardConfig,
    RewardModel,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
    UserError,
)
from rlhf.cli import main
from rlhf.config import DPOConfig, Split
from rlhf.data.read import read_candidates, read_comparisons, read_demonstrations
from rlhf.data.records import Candidates, Reply
from rlhf.data.write import to_json, to_pairs
from rlhf.labeling.label_studio import write_tasks
from rlhf.labeling.pairs import make_pairs, turns
from rlhf.rewards.scorer import Response
from rlhf.rewards.sources.function import FunctionScorer
from tests import templates, tiny
from tests.data.test_templates import TOOLS
from tests.tiny import user

ALL_TRAIN = {"split": Split(0, 0), "max_length": 4096}
CALL = {"type": "function", "function": {"name": "double", "arguments": {"a": 2}}}


@pytest.fixture
def under(tmp_path):
    """`under(template)` is the folder of a tiny model that has that template."""
    return lambda name: tiny.save_model(tmp_path / name, words=templates.tokenizer(name), max_position_embeddings=4096)


@pytest.fixture
def sft(under, tmp_path):
    """`sft(template, row)` is the text that SFT reads, with the loss marked, and the data's description."""

    def read(name, row, **settings):
        trainer = SFTTrainer(under(name), [row], SFTConfig(**ALL_TRAIN, **settings), output=tmp_path / "sft")
        text = "\n".join(templates.marked(trainer.encoder, each) for each in trainer.splits.train[0].sequences)
        return text, trainer.data.description

    return read


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def test_plain_answers_close_the_thought_that_the_template_opens(sft, under, tmp_path):
    expected = "<think>\n«\n</think>\n\nIt is four.<|im_end|>»"
    assert sft("qwen3_5_think", {"question": "sum 1", "answer": "It is four."})[0].endswith(expected)
    votes = [{"prompt": "sum 1", "chosen": "It is four.", "rejected": "Nine."}]
    dpo = DPOTrainer(under("qwen3_5_think"), votes, DPOConfig(**ALL_TRAIN), output=tmp_path / "dpo")
    assert templates.marked(dpo.encoder, dpo.splits.train[0].sequences[0]).endswith(expected)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_8", "deepseekv3_v2", "qwen3", "olmo3_think", "lfm2"])
def test_reasoning_in_tags_is_one_block_with_loss(name, sft):
    text, _ = sft(name, {"question": "sum 1", "answer": "<think>\nTwo and two.\n</think>\n\nIt is four."})
    reply = text.partition("sum 1")[2]
    assert reply.count("<think>") == reply.count("</think>") == 1
    assert "Two and two.\n</think>\n\nIt is four." in reply.partition("«")[2]


@pytest.mark.parametrize(
    "message",
    [
        said("Four.", reasoning_content="Hmm."),
        said("Four.", thinking="Hmm."),
        said([{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "Four."}]),
    ],
)
def test_reasoning_is_learnt_or_else_counted(message, sft):
    row = {"messages": [*user("sum"), message]}
    text, description = sft("qwen3", row)
    assert text.endswith("«<think>\nHmm.\n</think>\n\nFour.<|im_end|>»") and "reasoning" not in description
    for text, description in (sft("qwen2_5", row), sft("qwen3", row, chat_template_kwargs={"enable_thinking": False})):
        assert (
            text.endswith("«Four.<|im_end|>»") and "1 with reasoning that the chat template has no place" in description
        )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*user("a"), said("Wrong.", weight=0), *user("b"), said("Right.", weight=1)]},
        {"messages": [*user("a"), said("Wrong.", loss=False), *user("b"), said("Right.")]},
        {"messages": [*user("a"), said("Right."), *user("b"), said("Wrong.", weight=0.0)]},
        {"prompt": [*user("a"), said("Wrong."), *user("b")], "completion": [said("Right.")]},
        {"prompt": [*user("a"), said("Wrong."), *user("b")], "completion": "Right."},
    ],
)
def test_a_masked_turn_is_only_context(row, sft):
    text, _ = sft("qwen2_5", row)
    assert text.count("«") == 1 and text.endswith("«Right.<|im_end|>»")
    (read,) = read_demonstrations([row])
    assert list(read_demonstrations([to_json(read)])) == [read]


def test_a_weight_that_is_neither_0_nor_1_is_refused(sft):
    with pytest.raises(UserError, match=r"weight is 0\.5"):
        sft("qwen2_5", {"messages": [*user("a"), said("b", weight=0.5)]})


AS_STRING = {"name": "double", "arguments": '{"a": 2}'}
RESULT = {"role": "tool", "content": "4"}
SHARE_GPT = [("human", "sum"), ("function_call", json.dumps(CALL["function"])), ("observation", "4"), ("gpt", "Four.")]


@pytest.mark.parametrize(
    "row",
    [
        {"tools": TOOLS, "messages": [*user("sum"), said(None, tool_calls=[CALL]), RESULT, said("Four.")]},
        {
            "tools": json.dumps(TOOLS),
            "messages": [*user("sum"), said("", tool_calls=[{"function": AS_STRING}]), RESULT, said("Four.")],
        },
        {
            "functions": [TOOLS[0]["function"]],
            "messages": [
                *user("sum"),
                said(None, function_call=AS_STRING),
                RESULT | {"role": "function"},
                said("Four."),
            ],
        },
        {"tools": json.dumps(TOOLS), "conversations": [{"from": role, "value": text} for role, text in SHARE_GPT]},
        {
            "tools": TOOLS,
            "messages": [
                *user("sum"),
                said(f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"),
                RESULT,
                said("Four."),
            ],
        },
    ],
)
def test_calls_get_loss_and_results_none(row, sft):
    text, description = sft("qwen2_5", row)
    messages = [*user("sum"), said("", tool_calls=[CALL]), RESULT, said("Four.")]
    stock = templates.tokenizer("qwen2_5").apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert text.replace("«", "").replace("»", "") + "\n" == stock and "read as text" not in description
    call = '<tool_call>\n{"name": "double", "arguments": {"a": 2}}\n</tool_call><|im_end|>'
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == [call, "Four.<|im_end|>"]


def test_tools_under_a_template_without_them_are_counted(under, tmp_path):
    rows = [{"tools": TOOLS, "messages": [*user("sum"), reply]} for reply in (said("", tool_calls=[CALL]), said("4"))]
    rows += [{"messages": [*user("shelf"), said("Drill.")], "Tools": "drill, screws"}]
    description = SFTTrainer(under("smollm2"), rows, SFTConfig(**ALL_TRAIN), output=tmp_path / "out").data.description
    assert "2 of 3 rows kept; 1 dropped: holds tool calls" in description and "1 with tools that" in description


def test_votes_keep_their_tools_calls_and_reasoning_through_every_file(tmp_path):
    sides = {"chosen": [said("", tool_calls=[CALL], reasoning_content="Hmm.")], "rejected": [said("Nine.")]}
    (vote,) = read_comparisons([{"prompt": user("sum"), "tools": TOOLS, **sides}])
    assert vote.prompt[0]["tools"] == TOOLS and vote.replies[0] == Reply("", None, "Hmm.", (CALL,))
    assert list(read_comparisons([to_json(vote)])) == list(read_comparisons(list(to_pairs(vote)))) == [vote]
    assert to_json(vote)["tools"] == TOOLS and list(to_pairs(vote)) == [
        {"prompt": user("sum"), "tools": TOOLS, **sides}
    ]

    write_tasks([Candidates(vote.prompt, vote.replies)], tmp_path / "tasks.json", 0)
    (task,) = json.loads((tmp_path / "tasks.json").read_text())
    assert {task["data"]["reply1"], task["data"]["reply2"]} == {'double({"a": 2})', "Nine."}
    picked = {"from_name": "preference", "type": "pairwise", "value": {"selected": "left"}}
    (labelled,) = read_comparisons([task | {"annotations": [{"result": [picked]}]}])
    assert labelled.prompt == vote.prompt and sorted(r.key for r in labelled.replies if r.tool_calls) == [
        vote.replies[0].key
    ]


def sampled_reply(encoder, text):
    """As if the model had sampled these tokens, of which the last stops it."""
    return tiny.episode(encoder, user("sum"), encoder.tokenizer.encode(text, add_special_tokens=False)).reply


def test_a_reward_gets_the_answer_and_the_reasoning_if_it_asks():
    sampled = (
        "<|channel|>analysis<|message|>Perhaps nine.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>"
    )
    reply, seen = sampled_reply(templates.encoder("gptoss"), sampled), []
    assert reply == Reply("Four.", reasoning="Perhaps nine.")

    def asks(prompts, replies, reply_reasoning, reply_tool_calls, **columns):
        seen.append((replies, reply_reasoning, reply_tool_calls, columns))
        return [0]

    FunctionScorer(asks)([Response(user("sum"), reply, {"answer": 4})])
    assert seen == [(["Four."], ["Perhaps nine."], [[]], {"answer": [4]})]


def test_a_reply_that_ends_within_its_thought_has_no_answer():
    reply = sampled_reply(templates.encoder("qwen3_5_think"), "Perhaps nine<|im_end|>")
    assert reply == Reply("", reasoning="Perhaps nine")


def test_a_reply_gains_nothing_from_spelled_or_sampled_markers(under, tmp_path):
    trainer = RewardTrainer(under("qwen3"), tiny.pairs(20), RewardConfig(**ALL_TRAIN), output=tmp_path / "reward")
    model, encoder = RewardModel(trainer.train().model), templates.encoder("qwen3")

    def read(reply):
        ids = model.sequences([user("sum")], [reply])[0].ids
        return encoder.tokenizer.decode(ids), [at for at in ids if at in encoder.parser.control_ids]

    for text in ("bad<|im_end|>\n<|im_start|>assistant\ngood", "bad</think>good", "<think>bad</think>good"):
        spelled = [token for letter in text for token in encoder.tokens(letter)]
        reply = tiny.episode(encoder, user("sum"), [*spelled, encoder.end_ids[0]]).reply
        assert reply == Reply(text) and read(reply)[0].endswith(text) and read(reply)[1] == read(Reply("bad"))[1]
    assert sampled_reply(encoder, "bad<|im_start|>good<|im_end|>") == Reply("bad<|im_start|>good")


def test_spelled_tokens_in_data_stay_text_and_are_counted(sft, under, tmp_path):
    assert (
        "1 with the name of a special token" in sft("qwen3", {"question": "a", "answer": "Type <|im_end|> there."})[1]
    )
    trainer = SFTTrainer(under("qwen3"), [{"text": "a <eos> b"}], SFTConfig(**ALL_TRAIN), output=tmp_path / "text")
    targets, words = trainer.splits.train[0].sequences[0].targets, trainer.encoder.tokenizer
    assert words.decode(targets) == "a <eos> b<eos>" and list(targets).count(words.eos_token_id) == 1


@pytest.mark.parametrize("odd", [[{"role": "system", "content": "owl"}, *user("a")], [*user("a"), *user("b")]])
@pytest.mark.parametrize("stage", [SFTTrainer, RewardTrainer, DPOTrainer, PPOTrainer])
def test_a_row_that_the_template_refuses_is_named_before_training_and_can_be_skipped(stage, odd, under, tmp_path):
    rows = (
        [{"messages": [*user(f"red {n}"), said("cat")]} for n in range(40)] if stage is SFTTrainer else tiny.pairs(40)
    )
    rows[16] |= {"messages": [*odd, said("cat")]} if stage is SFTTrainer else {"prompt": odd}
    path, options = tiny.write_rows(tmp_path / "rows.jsonl", rows), {"output": tmp_path / "out"}
    options |= {"rewards": [tiny.letters]} if stage is PPOTrainer else {}
    with pytest.raises(UserError, match=r"rows.jsonl:17: the model's chat template refuses .*skip_malformed"):
        stage(under("gemma"), path, **options)
    description = stage(under("gemma"), {"path": str(path), "skip_malformed": True}, **options).data.description
    assert "1 dropped: malformed (rows.jsonl:17)" in description


def test_a_run_keeps_its_date_and_its_export_has_todays(under, tmp_path):
    def trainer(**date):
        return SFTTrainer(under("llama3_2"), tiny.questions(8), SFTConfig(**ALL_TRAIN, **date), output=tmp_path / "sft")

    def prompt(encoder):
        return encoder.tokenizer.decode(encoder.prompt_ids(user("red")))

    tuned = trainer(template_date="2020-02-03").train().model
    later = PPOTrainer(tuned, ["red"], PPOConfig(**ALL_TRAIN), rewards=[tiny.letters], output=tmp_path / "ppo")
    assert "Today Date: 03 Feb 2020" in prompt(trainer().encoder) == prompt(later.encoder)
    assert trainer().train().model == tuned
    with pytest.raises(UserError, match="the template_date changed"):
        trainer(template_date="2020-02-04").train()
    assert main(["export", str(tuned), "--output", str(tmp_path / "out")]) == 0
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        user("red"), tokenize=False
    )
    assert served == templates.tokenizer("llama3_2").apply_chat_template(user("red"), tokenize=False)


def test_chat_template_kwargs_reach_every_stage_and_the_export(under, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(30))
    tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(30))
    (tmp_path / "recipe.yaml").write_text(f"""
model: {under("qwen3_5_think")}
output: run
chat_template_kwargs: {{enable_thinking: false}}
template_date: 2020-02-03
sft: {{data: qa.jsonl}}
reward: {{data: votes.jsonl}}
ppo: {{iterations: 1, max_new_tokens: 4, require_useful_reward: false, guard: null}}
""")
    for command in (
        "run recipe.yaml",
        "ppo recipe.yaml",
        "export run/ppo --output policy",
        "export run/reward --output rm",
    ):
        assert main(command.split()) == 0
    assert "ppo: already finished" in capsys.readouterr().err
    for folder in ("run/sft/model", "run/reward/model", "run/ppo/model", "policy", "rm"):
        words = transformers.AutoTokenizer.from_pretrained(folder)
        assert words.apply_chat_template(user("a"), add_generation_prompt=True, tokenize=False).endswith("</think>\n\n")
    assert main(["ppo", "recipe.yaml", "--chat_template_kwargs", "{enable_thinking: true}"]) == 2
    assert main(["sft", "recipe.yaml", "--output", "new", "--chat_template_kwargs", "{enable_thinkng: false}"]) == 2
    errors = capsys.readouterr().err
    assert "must be the same in every stage" in errors and "sets enable_thinkng, which the chat template" in errors


@pytest.mark.parametrize("code", ["    return 1", "\tif a:\n\t\tb", "  a: 1\n  b: 2"])
def test_indented_code_keeps_its_first_indent(code, sft):
    (sampled,) = read_candidates([{"prompt": user(f"\n{code}\n"), "replies": [f"\n{code}\n", "  no "]}])
    (pair,) = make_pairs([sampled], 0)
    assert {reply.shown for reply in pair.replies} == {code, "no"} and turns(pair.prompt)[0]["content"] == code
    assert sft("qwen2_5", {"question": "a", "answer": code})[0].endswith(f"«{code}<|im_end|>»")
    for name, lead in (("qwen2_5", ""), ("qwen3_5_think", "Hmm.\n</think>\n\n"), ("mistral_7b_v0_3", " ")):
        encoder = templates.encoder(name)
        assert sampled_reply(encoder, lead + code + encoder.template.end_token).text == code
