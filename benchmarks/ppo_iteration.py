"""Seconds for one PPO iteration, here and in TRL 1.12, on the same work. docs/performance.md has the method.

pip install --no-deps --target build/trl-1.12 trl==1.12.0
python benchmarks/ppo_iteration.py PROMPTS --peer build/trl-1.12
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf.data.read import read_prompts
from rlhf.engine.machine import Machine

RANK, RATE = 16, 1e-5


def ours(options, prompts, reward, folder):
    config = rlhf.PPOConfig(
        iterations=options.iterations,
        prompts_per_iteration=len(prompts),
        samples_per_prompt=options.samples,
        max_new_tokens=options.max_new_tokens,
        lora=rlhf.LoRA(RANK),
        learning_rate=RATE,
        critic="separate",
        critic_warmup=0,
        split=rlhf.Split(0, 0),
    )
    rlhf.PPOTrainer(options.model, prompts, config, rewards=[reward], output=folder).train()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row["seconds"] for row in rows], [row["tokens"] for row in rows]


def peer(options, prompts, reward, folder):
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import TrainerCallback
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    machine, tokenizer = Machine(), AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.unk_token  # TRL finds lengths by the pad id, which must not occur in a prompt
    rows = Dataset.from_list([{"input_ids": ids(tokenizer, p)} for p in prompts for _ in range(options.samples)])
    lora = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}
    scorer, critic = (AutoModelForSequenceClassification.from_pretrained(reward, dtype=machine.dtype) for _ in range(2))
    config = PPOConfig(
        output_dir=str(folder),
        total_episodes=options.iterations * len(rows),
        per_device_train_batch_size=options.peer_micro_batch,
        gradient_accumulation_steps=len(rows) // options.peer_micro_batch,
        local_rollout_forward_batch_size=options.peer_rollout_batch,
        response_length=options.max_new_tokens,
        temperature=1.0,
        stop_token="eos",
        missing_eos_penalty=1.0,
        num_ppo_epochs=1,
        learning_rate=RATE,
        num_sample_generations=0,
        gradient_checkpointing=False,
        bf16=machine.dtype == torch.bfloat16,
        use_cpu=machine.device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    times, tokens, generate = [], [], ppo_trainer.batch_generation

    def counted(model, queries, *arguments):
        sequences, logits = generate(model, queries, *arguments)
        ended = sequences[:, queries.shape[1] :] == tokenizer.eos_token_id
        replies = (ended.cumsum(1) - ended.long() == 0).sum()  # up to and including the first end token
        tokens.append(int((queries != tokenizer.pad_token_id).sum() + replies))
        return sequences, logits

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    ppo_trainer.batch_generation = counted
    PPOTrainer(
        config,
        tokenizer,
        AutoModelForCausalLM.from_pretrained(options.model, dtype=machine.dtype),
        ref_model=None,
        reward_model=scorer,
        value_model=get_peft_model(critic, LoraConfig(task_type="SEQ_CLS", **lora)),
        train_dataset=rows,
        eval_dataset=rows,
        peft_config=LoraConfig(task_type="CAUSAL_LM", **lora),
        callbacks=[Clock()],
    ).train()
    return [end - start for start, end in pairwise(times)], tokens


def ids(tokenizer, prompt):
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def measure(options):
    """One side, in this process."""
    tokenizer, folder = AutoTokenizer.from_pretrained(options.model), Path(options.folder)
    short = (p for p in read_prompts(options.prompts) if len(ids(tokenizer, p)) <= options.max_prompt_tokens)
    prompts = list(islice(short, options.replies // options.samples))
    side = {"rlhf": ours, "trl": peer}[options.side]
    seconds, tokens = side(options, prompts, str(folder / "reward"), folder / options.side)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    (folder / f"{options.side}.json").write_text(json.dumps({"seconds": seconds, "tokens": tokens, "peak": peak}))


def compare(options):
    """Each side in turn, in a process of its own, with one reward model of the policy's size."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        reward = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1)
        for part in (reward, AutoTokenizer.from_pretrained(options.model)):
            part.save_pretrained(Path(folder, "reward"))
        medians = {}
        for side in ("rlhf", "trl") if options.peer else ("rlhf",):
            extra = {"PYTHONPATH": options.peer, "HF_HUB_DISABLE_TELEMETRY": "1"} if side == "trl" else {}
            command = [sys.executable, *sys.argv, "--side", side, "--folder", folder]
            subprocess.run(command, env=os.environ | extra, stdout=sys.stderr, check=True)
            result = json.loads(Path(folder, f"{side}.json").read_text())
            medians[side], each = statistics.median(result["seconds"]), [round(s, 1) for s in result["seconds"]]
            print(f"{side:<5}{medians[side]:6.1f} s {each}  tokens {result['tokens']}  peak {result['peak']:.1f} GiB")
    if options.peer:
        print(f"{medians['trl'] / medians['rlhf']:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", help="any file of chat prompts, Q&A or comparisons")
    parser.add_argument("--peer", help="the folder that holds TRL 1.12; without it, only rlhf is timed")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"iterations": 3, "replies": 32, "samples": 1, "max-prompt-tokens": 256, "max-new-tokens": 64}
    for name, default in (sizes | {"peer-micro-batch": 2, "peer-rollout-batch": 8}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    for name in ("--side", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (measure if arguments.side else compare)(arguments)
