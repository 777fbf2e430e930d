"""rlhf's side. Each function returns every round's seconds and tokens; a trainer's come from its metrics.jsonl."""

import gc
import time

import numpy as np

import rlhf
from benchmarks.speed.work import RANK, RATE
from rlhf.data.records import PromptRow
from rlhf.data.tally import Tally
from rlhf.rollout.config import ReplyConfig
from rlhf.rollout.policies import PolicySet
from rlhf.runs.folder import StageFolder


def _shared(work):
    lora = rlhf.LoRA(RANK) if work.lora else None
    return {"lora": lora, "learning_rate": RATE, "precision": work.precision, "split": rlhf.Split(0, 0)}


def _supervised(work):
    return {"batch_size": work.batch, "eval_every": 0, **_shared(work)}  # the peer does not validate either


def _rounds(work, folder):
    rows = StageFolder(folder / "run").rows("metrics")
    return [np.reshape([row[key] for row in rows], (-1, work.steps)).sum(1).tolist() for key in ("seconds", "tokens")]


def ppo(work, folder, critic="separate"):
    config = rlhf.PPOConfig(
        iterations=work.rounds,
        prompts_per_iteration=work.batch,
        samples_per_prompt=work.samples,
        max_new_tokens=work.max_new_tokens,
        max_length=work.max_tokens + work.max_new_tokens,
        temperature=1.0,  # the peer's, which decides how long the replies are
        epochs=work.epochs,
        critic=critic,
        guard=None,  # the peer makes no checks either
        quantize=work.quantize,
        activation_checkpointing=bool(work.quantize),
        cuda_graphs=work.cuda_graphs,
        **_shared(work),
    )
    rlhf.PPOTrainer(work.model, work.data, config, rewards=[folder.parent / "reward"], output=folder / "run").train()
    return _rounds(work, folder)


def rloo(work, folder):
    return ppo(work, folder, critic="none")


def dpo(work, folder):
    """Every round is a first epoch, on its own run, so that each pays for the reference."""
    config, rounds = rlhf.DPOConfig(guard=None, **_supervised(work)), []
    for each in (folder / str(n) for n in range(work.rounds)):
        rlhf.DPOTrainer(work.model, work.data, config, output=each / "run").train()
        rounds.append(_rounds(work, each))
        gc.collect()
    return [[metrics[at][0] for metrics in rounds] for at in (0, 1)]


def reward(work, folder):
    config = rlhf.RewardConfig(epochs=work.rounds, synthetic_negatives=0, **_supervised(work))
    rlhf.RewardTrainer(work.model, work.data, config, output=folder / "run").train()
    return _rounds(work, folder)


def sft(work, folder):
    config = rlhf.SFTConfig(epochs=work.rounds, **_supervised(work))
    rlhf.SFTTrainer(work.model, work.data, config, output=folder / "run").train()
    return _rounds(work, folder)


def sample(work, folder):
    """What `rlhf sample` does once its model has loaded."""
    policies = PolicySet([work.model], ReplyConfig(max_new_tokens=work.max_new_tokens, temperature=1.0))
    sampler, seconds, tokens = policies.load(0, chat=True), [], []
    for stream in range(work.rounds):
        start = time.perf_counter()
        (prompts,) = policies.encode([PromptRow(row["prompt"]) for row in work.data], Tally())
        episodes = policies.sample(policies.names[0], sampler, prompts, work.samples, stream)
        seconds.append(time.perf_counter() - start)
        tokens.append(sum(len(episode.ids) for episode in episodes))
    return seconds, tokens
