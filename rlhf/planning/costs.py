"""A stage's memory, tokens and arithmetic. docs/scale.md says what is counted."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rlhf.config import PPOConfig
from rlhf.engine import budget, memory
from rlhf.engine.devices import DTYPES
from rlhf.engine.logprobs import CPU_CHUNK, GPU_CHUNK
from rlhf.planning.amounts import Amount
from rlhf.planning.shapes import Shape

GIB = 1 << 30
FP32 = 4
NF4 = 0.5 + 1 / 64  # bytes a weight, with its share of a scale
GPU_PROCESS, CPU_PROCESS = 1.0 * GIB, 0.55 * GIB  # CUDA's context and workspaces; Python and its libraries
# What a pass takes over what it keeps: on a CPU, its attention weights and the heap's fragments too.
GPU_SLACK, CPU_SLACK = 1 / budget.FREE_SHARE, 1.4


@dataclass(frozen=True)
class Hardware:
    gpu_memory: float | None = None  # GiB of each; None is this machine's CPU
    gpus: int = 1
    dtype: torch.dtype = torch.bfloat16  # of `precision: auto`
    workers: int = 1


@dataclass(frozen=True)
class Job:
    """One stage. PPO's `rewards` are its reward models and judge, of which `critic` may be one."""

    stage: str
    config: Any
    model: Shape
    amount: Amount
    reference: Shape | None = None
    critic: Shape | None = None
    rewards: list[Shape] = field(default_factory=list)
    mix: Amount | None = None  # PPO's pretraining data


def memory_of(job: Job, hardware: Hardware) -> dict[str, float]:
    """Bytes on each device at the peak, by use. A GPU's passes grow into free memory, so there this is the least."""
    config, on_gpu = job.config, hardware.gpu_memory is not None
    dtype = DTYPES.get(config.precision, hardware.dtype)
    trained = [(job.model, job.stage != "reward"), *([(job.critic, False)] if job.critic else [])]
    sizes = [shape.adapter(config.lora) if config.lora else shape.parameters(writes) for shape, writes in trained]
    shards = 1 if config.lora else hardware.gpus
    copies = 0 if config.lora else memory.copy_bytes(job.model.config, sizes[0], dtype, sharded=shards > 1)
    passes = _pass_bytes(job, hardware, dtype) + copies
    sampling = _sampling_bytes(job, hardware, dtype) + (0 if config.lora else sizes[0] * dtype.itemsize)
    return {
        "frozen weights": _frozen_bytes(job, trained if config.lora else [], dtype),
        "trained weights, gradients and Adam": 4 * FP32 * sum(sizes) / shards,
        "passes": max(passes, sampling) if job.stage == "ppo" else passes,
        "the process": GPU_PROCESS if on_gpu else CPU_PROCESS,
    }


def _frozen_bytes(job: Job, adapted: list[tuple[Shape, bool]], dtype: torch.dtype) -> float:
    """Equal bases are held once. Each shape comes with whether it writes, and so has an output layer."""
    config, bases, adapters = job.config, {}, 0
    frozen = [*((shape, False) for shape in job.rewards), *([(job.reference, True)] if job.reference else [])]
    for at, (shape, writes) in enumerate(frozen + adapted):
        whole_reward = at < len(job.rewards) and not shape.own_lora
        small = shape.products if config.quantize and not whole_reward else 0
        bases[shape.base, small, writes] = (shape.parameters(writes) - small) * dtype.itemsize + small * NF4
        adapters += shape.adapter(shape.own_lora) if shape.own_lora and at < len(frozen) else 0
    return FP32 * adapters + sum(
        size for (*base, writes), size in bases.items() if writes or (*base, True) not in bases
    )


def _pass_bytes(job: Job, hardware: Hardware, dtype: torch.dtype) -> float:
    config, amount, on_gpu = job.config, job.amount, hardware.gpu_memory is not None
    if job.stage == "ppo":
        rows = (amount.prompts + config.reply_limit).clip(max=config.max_length)
        group = amount.prompts.mean() + config.samples_per_prompt * config.reply_limit
        step = config.prompts_per_iteration * group
        rows = np.append(rows, job.mix.prompts + job.mix.replies) if job.mix else rows
    else:
        rows = amount.prompts + amount.replies
        step = config.batch_size * rows.mean()
    workers = hardware.workers if config.lora else 1
    size = min(config.micro_batch_tokens or (0 if on_gpu else budget.CPU_TOKENS), step / workers / hardware.gpus)
    tokens = max(size, rows.max()) + size * (workers - 1)  # a row is never split
    each = memory.pass_bytes(job.model.config, dtype, keeps_layers=not config.activation_checkpointing)
    read = 0 if job.stage == "reward" else min(tokens, GPU_CHUNK if on_gpu else CPU_CHUNK)
    logit = dtype.itemsize if config.lora and not on_gpu else budget.LOGIT_BYTES  # that softmax works in place
    return tokens * each * (GPU_SLACK if on_gpu else CPU_SLACK) + read * job.model.config.vocab_size * logit


def _sampling_bytes(job: Job, hardware: Hardware, dtype: torch.dtype) -> float:
    """A GPU can sample a prompt at a time. A CPU takes all that its cache allows, beside a copy of the weights."""
    if not isinstance(config := job.config, PPOConfig):
        return 0
    longest = min(job.amount.prompts.max(), config.max_length - config.reply_limit)
    one = (longest + config.samples_per_prompt * config.reply_limit) * memory.cache_bytes(job.model.config, dtype)
    if hardware.gpu_memory is not None:
        return 2 * one
    copy = job.model.products * dtype.itemsize * (dtype == torch.bfloat16 and not config.quantize)
    return min(one * config.prompts_per_iteration, budget.CPU_CACHE_BYTES) + copy


def work_of(job: Job) -> tuple[int, float, float]:
    """Steps, tokens as metrics.jsonl counts them, and FLOPs. PPO's replies are taken to run to their limit."""
    config, amount = job.config, job.amount
    training = (2 if config.lora else 3) + config.activation_checkpointing  # in forward passes

    def forward(shape: Shape | None, tokens: float, read: float = 0) -> float:
        return 2 * (shape.products * tokens + shape.output_layer * read) if shape else 0

    if job.stage != "ppo":
        times = config.epochs * (1 - config.split.validation - config.split.test)
        computed, read = (amount.prompts + amount.replies).sum(), amount.replies.sum() * (job.stage != "reward")
        tokens = (amount.prompts * amount.counts + amount.replies).sum()
        steps = math.ceil(times * len(amount.prompts) / config.batch_size)
        referring = times / max(config.epochs, 1) * forward(job.reference, computed, read)  # in the first epoch alone
        return steps, times * tokens, times * training * forward(job.model, computed, read) + referring
    prompts = config.iterations * config.prompts_per_iteration
    asked, read = prompts * amount.prompts.mean(), prompts * config.samples_per_prompt * config.reply_limit
    updates = config.epochs * training + (config.epochs * config.minibatches > 1)
    flops = (1 + updates) * forward(job.model, asked + read, read) + forward(job.reference, asked + read, read)
    flops += updates * forward(job.critic, asked + read) + sum(forward(each, asked + read) for each in job.rewards)
    if job.mix and config.pretrain_weight:
        rows = config.iterations * config.epochs * config.minibatches * config.pretrain_batch_size
        flops += (
            rows * training * forward(job.model, (job.mix.prompts + job.mix.replies).mean(), job.mix.replies.mean())
        )
    return config.iterations, asked * config.samples_per_prompt + read, flops
