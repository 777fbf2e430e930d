"""Estimates of a stage's memory, tokens and FLOPs. docs/scale.md says what is counted."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rlhf.config import PPOConfig
from rlhf.engine import budget, memory
from rlhf.engine.devices import DTYPES
from rlhf.engine.logprobs import CPU_CHUNK, GPU_CHUNK
from rlhf.planning.amounts import TokenCounts
from rlhf.planning.shapes import ModelShape

GIB = 1 << 30
FP32 = 4
NF4 = 0.5 + 1 / 64  # bytes per weight, including the quantisation constants
GPU_PROCESS, CPU_PROCESS = 1.0 * GIB, 0.55 * GIB  # CUDA's context and workspaces; Python and its libraries
# Peak memory over saved activations. On a CPU this also covers attention weights and heap fragmentation.
GPU_SLACK, CPU_SLACK = 1 / budget.FREE_FRACTION, 1.4


@dataclass(frozen=True)
class Hardware:
    gpu_memory: float | None = None  # GiB per GPU; None means this machine's CPU
    gpus: int = 1
    dtype: torch.dtype = torch.bfloat16  # what `precision: auto` chooses
    workers: int = 1


@dataclass(frozen=True)
class Job:
    """One stage. For PPO, `rewards` holds the reward models and the judge, and `critic` may be one of them."""

    stage: str
    config: Any
    model: ModelShape
    data: TokenCounts
    reference: ModelShape | None = None
    critic: ModelShape | None = None
    rewards: list[ModelShape] = field(default_factory=list)
    pretrain_data: TokenCounts | None = None


class Memory(NamedTuple):
    total: float  # GiB
    by_use: dict[str, float]


def estimate_memory(job: Job, hardware: Hardware) -> Memory:
    """Peak memory per device. On a GPU this is a minimum, because micro-batches grow to fill free memory."""
    lora, on_gpu = job.config.lora, hardware.gpu_memory is not None
    dtype = DTYPES.get(job.config.precision, hardware.dtype)
    trained = [(job.model, job.stage != "reward"), *([(job.critic, False)] if job.critic else [])]
    sizes = [shape.lora_parameters(lora) if lora else shape.parameters(lm_head) for shape, lm_head in trained]
    shards = 1 if lora else hardware.gpus
    copies = 0 if lora else memory.weight_copy_bytes(job.model.config, sizes[0], dtype, sharded=shards > 1)
    activations = _activation_bytes(job, hardware, dtype) + copies
    sampling = _sampling_bytes(job, hardware, dtype) + (0 if lora else sizes[0] * dtype.itemsize)
    parts = {
        "frozen weights": _frozen_bytes(job, trained if lora else [], dtype),
        "trained weights, gradients and Adam": 4 * FP32 * sum(sizes) / shards,
        "passes": max(activations, sampling) if job.stage == "ppo" else activations,
        "the process": GPU_PROCESS if on_gpu else CPU_PROCESS,
    }
    return Memory(float(sum(parts.values())) / GIB, {use: size / GIB for use, size in parts.items()})


def _frozen_bytes(job: Job, adapted: list[tuple[ModelShape, bool]], dtype: torch.dtype) -> float:
    """Equal base models count once. `adapted` pairs each LoRA-trained model with whether it has an LM head."""
    config, bases, adapters = job.config, {}, 0
    frozen = [*((shape, False) for shape in job.rewards), *([(job.reference, True)] if job.reference else [])]
    for i, (shape, lm_head) in enumerate(frozen + adapted):
        full_reward_model = i < len(job.rewards) and not shape.saved_lora
        quantized = shape.linear_parameters if config.quantize and not full_reward_model else 0
        unquantized = shape.parameters(lm_head) - quantized
        bases[shape.base, quantized, lm_head] = unquantized * dtype.itemsize + quantized * NF4
        adapters += shape.lora_parameters(shape.saved_lora) if shape.saved_lora and i < len(frozen) else 0
    distinct = (size for (*base, lm_head), size in bases.items() if lm_head or (*base, True) not in bases)
    return FP32 * adapters + sum(distinct)


def _activation_bytes(job: Job, hardware: Hardware, dtype: torch.dtype) -> float:
    config, data, on_gpu = job.config, job.data, hardware.gpu_memory is not None
    if job.stage == "ppo":
        lengths = (data.prompts + config.reply_limit).clip(max=config.max_length)
        group = data.prompts.mean() + config.samples_per_prompt * config.reply_limit
        step_tokens = config.prompts_per_iteration * group
        lengths = np.append(lengths, job.pretrain_data.lengths) if job.pretrain_data else lengths
    else:
        lengths = data.lengths
        step_tokens = config.batch_size * lengths.mean()
    workers = hardware.workers if config.lora else 1
    size = min(config.micro_batch_tokens or (0 if on_gpu else budget.CPU_TOKENS), step_tokens / workers / hardware.gpus)
    tokens = max(size, lengths.max()) + size * (workers - 1)  # a row is never split
    token_bytes = memory.activation_bytes(
        job.model.config, dtype, saves_activations=not config.activation_checkpointing
    )
    logit_rows = 0 if job.stage == "reward" else min(tokens, GPU_CHUNK if on_gpu else CPU_CHUNK)
    logit_bytes = dtype.itemsize if config.lora and not on_gpu else budget.LOGIT_BYTES  # this softmax is in place
    slack = GPU_SLACK if on_gpu else CPU_SLACK
    return tokens * token_bytes * slack + logit_rows * job.model.config.vocab_size * logit_bytes


def _sampling_bytes(job: Job, hardware: Hardware, dtype: torch.dtype) -> float:
    """A GPU can sample one prompt at a time. A CPU fills its KV cache budget, and holds prepacked weights too."""
    if not isinstance(config := job.config, PPOConfig):
        return 0
    longest = min(job.data.prompts.max(), config.max_length - config.reply_limit)
    tokens = longest + config.samples_per_prompt * config.reply_limit
    per_prompt = tokens * memory.kv_cache_bytes(job.model.config, dtype)
    if hardware.gpu_memory is not None:
        return 2 * per_prompt
    prepacked = job.model.linear_parameters * dtype.itemsize * (dtype == torch.bfloat16 and not config.quantize)
    return min(per_prompt * config.prompts_per_iteration, budget.CPU_CACHE_BYTES) + prepacked


def estimate_compute(job: Job) -> tuple[int, float, float]:
    """Steps, tokens as metrics.jsonl counts them, and FLOPs. PPO's replies are assumed to reach their length limit."""
    config, data = job.config, job.data
    step_cost = (2 if config.lora else 3) + config.activation_checkpointing  # a step's cost, in forward passes

    def forward(shape: ModelShape | None, tokens: float, targets: float = 0) -> float:
        return 2 * (shape.linear_parameters * tokens + shape.lm_head_parameters * targets) if shape else 0

    if job.stage != "ppo":
        epochs = config.epochs * (1 - config.split.validation - config.split.test)
        computed, targets = data.lengths.sum(), data.replies.sum() * (job.stage != "reward")
        tokens = (data.prompts * data.counts + data.replies).sum()
        steps = math.ceil(epochs * len(data.prompts) / config.batch_size)
        reference = epochs / max(config.epochs, 1) * forward(job.reference, computed, targets)  # first epoch only
        return steps, epochs * tokens, epochs * step_cost * forward(job.model, computed, targets) + reference
    prompts = config.iterations * config.prompts_per_iteration
    prompt_tokens = prompts * data.prompts.mean()
    targets = prompts * config.samples_per_prompt * config.reply_limit
    total = prompt_tokens + targets
    updates = config.epochs * step_cost + (config.epochs * config.minibatches > 1)
    flops = (1 + updates) * forward(job.model, total, targets) + forward(job.reference, total, targets)
    flops += updates * forward(job.critic, total) + sum(forward(reward, total) for reward in job.rewards)
    if job.pretrain_data and config.pretrain_weight:
        rows = config.iterations * config.epochs * config.minibatches * config.pretrain_batch_size
        flops += (
            rows * step_cost * forward(job.model, job.pretrain_data.lengths.mean(), job.pretrain_data.replies.mean())
        )
    return config.iterations, prompt_tokens * config.samples_per_prompt + targets, flops
