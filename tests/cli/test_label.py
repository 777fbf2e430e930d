import json
import socket
import sys
from types import SimpleNamespace

import pytest

from rlhf.cli import label, main


def write_samples(path, *groups):
    records = ({"prompt": f"p{n}", "replies": [{"text": text} for text in texts]} for n, texts in enumerate(groups))
    path.write_text("\n".join(map(json.dumps, records)))


@pytest.fixture(autouse=True)
def queues(tmp_path, monkeypatch):
    """The queues that the command would have served."""
    monkeypatch.chdir(tmp_path)
    write_samples(tmp_path / "samples.jsonl", ["0", "5", "7"], ["1", "9", "1.5"], ["same", "same"])
    queues = []
    monkeypatch.setattr(label, "serve", lambda queue, listener: queues.append(queue))
    return queues


def run(*arguments):
    return main(["label", "samples.jsonl", "--output", "votes.jsonl", "--port", "0", *arguments])


def test_a_reward_model_picks_and_orders_the_pairs(queues, monkeypatch, capsys):
    models = {"runs/x/reward": lambda prompts, replies: [float(reply) for reply in replies]}
    monkeypatch.setitem(sys.modules, "rlhf.rewards.model", SimpleNamespace(RewardModel=models.get))
    assert run("--reward", "runs/x/reward", "--pairs-per-prompt", "1") == 0
    assert [[reply.text for reply in pair.replies] for pair in queues[0].pairs] == [["1", "1.5"], ["5", "7"]]
    assert "1 dropped: no two different replies" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "./samples.jsonl"], "a file of their own"),
        (["--output", "votes.csv"], "ends in .jsonl"),
        (["--output", "samples.jsonl/votes.jsonl"], "cannot write there"),
        (["--votes-per-pair", "0"], "at least 1"),
        (["--overlap", "10"], "at most 1"),
        (["--port", "70000"], "65535"),
    ],
)
def test_mistakes(arguments, message, queues, capsys):
    assert (run(*arguments), queues) == (2, [])
    assert message in capsys.readouterr().err


def test_nothing_to_label(tmp_path, capsys):
    write_samples(tmp_path / "samples.jsonl", ["same", "same"])
    assert run() == 2
    assert "samples.jsonl: no prompt has two different replies" in capsys.readouterr().err


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run("--port", str(taken.getsockname()[1])) == 2
    assert "Choose another with --port" in capsys.readouterr().err


def test_too_many_pairs_are_refused_with_a_way_that_works(queues, tmp_path, capsys):
    write_samples(tmp_path / "samples.jsonl", *[list(map(str, range(200)))] * 11)
    assert run() == 2
    assert "218,900 pairs, and the maximum is 200,000. Give --pairs-per-prompt 18181" in capsys.readouterr().err
    assert run("--pairs-per-prompt", "5") == run("--pairs-per-prompt", "5") == 0
    assert len(queues[0].pairs) == 55 and queues[0].pairs == queues[1].pairs
    assert len({reply.text for pair in queues[0].pairs for reply in pair.replies}) > 50


@pytest.mark.parametrize(
    ("ending", "advice"),
    [(b'{"prompt": "p", "repl', "--skip-malformed"), (b'{"prompt": "\xe9", "replies": ["a", "b"]}', "--encoding")],
)
def test_the_flag_that_a_damaged_file_calls_for_exists(ending, advice, queues, tmp_path, capsys):
    (tmp_path / "samples.jsonl").write_bytes((tmp_path / "samples.jsonl").read_bytes() + b"\n" + ending)
    assert run() == 2
    assert advice in capsys.readouterr().err
    assert run(advice, *["latin-1"] * (advice == "--encoding")) == 0
    assert len(queues[0].pairs) == 6 + (advice == "--encoding")
