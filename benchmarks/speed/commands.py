"""Whole commands, each in a new process: python -m benchmarks.speed.commands PAIRS [--rows 100000 1000000]

Start-up, `score`, `compare` and `chat`, beside the same few lines on transformers; and preparing data, cold and cached.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.work import PPO, ROWS, save_reward_model, with_data

LOAD = f"import json, sys, torch, transformers as t; torch.set_grad_enabled(False); name = {PPO.model!r}\n"
SCORE = f"""{LOAD}
model = t.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=1, dtype=torch.bfloat16)
words = t.AutoTokenizer.from_pretrained(name)
for row in map(json.loads, open(sys.argv[2])):
    for reply in row["replies"]:
        turns = [*row["prompt"], {{"role": "assistant", "content": reply["text"]}}]
        model(**words.apply_chat_template(turns, return_tensors="pt"))
"""
CHAT = f"""{LOAD}
model, words = t.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), t.AutoTokenizer.from_pretrained(name)
turns = [{{"role": "user", "content": input()}}]
ids = words.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
print(words.decode(model.generate(**ids, do_sample=True, top_k=0, max_new_tokens=200)[0, ids["input_ids"].shape[1] :]))
"""
PREPARE = f"import sys, rlhf; rlhf.SFTTrainer({PPO.model!r}, sys.argv[1])"
QUESTION = b"Write a long story about a lighthouse keeper.\n"


def timed(name, *arguments, **environment):
    start, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL, **pipes) as process:
        os.write(process.stdin.fileno(), QUESTION)
        process.stdin.close()
        printed = len(process.stdout.read())
        _, status, usage = os.wait4(process.pid, 0)
    metrics = f"{time.perf_counter() - start:6.1f} s, peak {usage.ru_maxrss / 2**20:.2f} GiB, {printed} bytes printed"
    print(f"{name:<34}{'failed' if status else metrics}", flush=True)


def commands(pairs, folder):
    rows = with_data(replace(ROWS["reward-pairs"], steps=4), pairs).data
    (votes := folder / "votes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    save_reward_model(PPO.model, reward := folder / "reward")
    rlhf, short = ("-m", "rlhf"), ("--max-new-tokens", 64)
    timed("rlhf --help", *rlhf, "--help")
    timed("rlhf run --help", *rlhf, "run", "--help")
    timed("importing our SFT trainer", "-c", "from rlhf import SFTTrainer")
    timed("importing TRL's", "-c", "from trl import SFTTrainer", PYTHONPATH="build/trl")
    timed("rlhf score, 32 pairs", *rlhf, "score", reward, votes)
    timed("transformers, the same", "-c", SCORE, reward, votes)
    timed("rlhf chat, up to 200 tokens", *rlhf, "chat", PPO.model, "--max-new-tokens", 200)
    timed("transformers, the same", "-c", CHAT)
    other = PPO.model.replace("135M", "360M")
    timed("rlhf compare, 32 prompts", *rlhf, "compare", PPO.model, other, "--prompts", votes, "--judge", reward, *short)


def preparing(count, folder):
    rng, words = (
        random.Random(0),
        Path(__file__).parents[2].joinpath("data/helpdesk/answers.jsonl").read_text().split(),
    )
    with (path := folder / f"{count}.jsonl").open("w") as file:
        for number in range(count):
            question, answer = (" ".join(rng.choices(words, k=size)) for size in (12, 40))
            print(json.dumps({"question": f"{question} {number}?", "answer": answer}), file=file)
    for state in ("cold", "cached"):
        timed(f"preparing {count:,} rows, {state}", "-c", PREPARE, path, HF_ASSETS_CACHE=str(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", help="comparisons")
    parser.add_argument("--rows", type=int, nargs="+", help="time only the preparing of this many generated rows")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for count in options.rows or []:
            preparing(count, Path(scratch))
        if not options.rows:
            commands(options.pairs, Path(scratch))
