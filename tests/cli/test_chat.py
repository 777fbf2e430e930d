import io

import pytest
import torch
import transformers

from rlhf.cli import main
from rlhf.rollout.chat import Conversation
from rlhf.rollout.config import ReplyConfig
from rlhf.rollout.policies import PolicySet
from tests import tiny


@pytest.fixture
def chat(monkeypatch, capsys):
    for feature in ("avx512_bf16", "amx_tile"):
        monkeypatch.setattr(f"torch.cpu._is_{feature}_supported", lambda: False)

    def talk(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", *map(str, arguments)]) == 0
        return capsys.readouterr()

    return talk


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_reply_is_streamed_token_by_token(kind, model):
    shown, side = [], Conversation(PolicySet([model(kind)], ReplyConfig(max_new_tokens=12)), 0)
    episode = side.reply("red", shown.append)
    assert len(shown) == len(episode.sampler_log_probs) - episode.finished > 1
    text = episode.reply.text
    assert all(text.startswith(part) for part in shown) and shown[-1] == text


def test_greedy_replies_match_transformers_with_the_history_until_a_reset(chat, model):
    plain, words = tiny.plain_model(model()), transformers.AutoTokenizer.from_pretrained(model())

    def greedy(messages):
        ids = torch.tensor([words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
        return words.decode(plain.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]).removesuffix("<end>").strip()

    first, alone = greedy(tiny.user("red")), greedy(tiny.user("blue"))
    second = greedy([*tiny.user("red"), {"role": "assistant", "content": first}, *tiny.user("blue")])
    said = chat("red\n\nblue\n/reset\nblue\n/quit\nred\n", model(), "--temperature", "0", "--max-new-tokens", "6").out
    assert "".join(said.replace("[cut off]", "").split()) == "".join((first + second + alone).split())
    assert second != alone


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_two_stages_answer_side_by_side_and_a_line_too_long_loses_nothing(terminal, chat, run, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    said = chat("cat " * 300 + "\nred\n", run / "sft", run / "ppo")
    assert "support/sft" in said.out and "support/ppo" in said.out and "no room for a reply" in said.err
