"""Planning a recipe on given hardware: what each stage needs, whether it fits, and what to change if it does not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

import numpy as np
import psutil
import torch

from rlhf.config import LoRA
from rlhf.engine.cpu.workers import cpu_workers
from rlhf.engine.devices import best_dtype
from rlhf.errors import UserError
from rlhf.models.folders import resolve
from rlhf.planning.amounts import TokenCounts, count_tokens
from rlhf.planning.costs import GIB, Hardware, Job, estimate_compute, estimate_memory
from rlhf.planning.shapes import ModelShape
from rlhf.recipe.sections import Recipe
from rlhf.stages import POLICIES

MAX_GPUS = 1024


@dataclass(frozen=True)
class StagePlan:
    steps: int
    tokens: int
    flops: float
    memory: float  # GiB on each device
    parts: dict[str, float]  # the same, broken down by use
    fits: bool
    ways_out: list[str]


def plan(recipe: Recipe, hardware: Hardware) -> dict[str, StagePlan]:
    return {stage: _plan_stage(job, hardware) for stage, job in zip(recipe.stages, _jobs(recipe), strict=True)}


def _plan_stage(job: Job, hardware: Hardware) -> StagePlan:
    steps, tokens, flops = estimate_compute(job)
    total, parts = estimate_memory(job, hardware)
    fits = total <= memory_limit(hardware)
    return StagePlan(steps, int(tokens), flops, total, parts, fits, [] if fits else _suggestions(job, hardware))


def detect_hardware(gpu_memory: float | None, gpus: int) -> Hardware:
    """The given GPUs. If no memory size is given, this machine's GPU, or else its CPU."""
    if gpu_memory:
        return Hardware(gpu_memory, gpus)
    if torch.cuda.is_available():
        return Hardware(torch.cuda.get_device_properties(0).total_memory / GIB, gpus)
    if gpus > 1:
        raise UserError("--gpus needs --gpu-memory, since this machine has no GPU.")
    device = torch.device("mps" if torch.mps.is_available() else "cpu")  # a Mac's GPU shares main memory
    return Hardware(dtype=best_dtype(device), workers=cpu_workers(device))


def memory_limit(hardware: Hardware) -> float:
    return hardware.gpu_memory or psutil.virtual_memory().total / GIB


def _jobs(recipe: Recipe) -> Iterator[Job]:
    """A stage's output has the shape of its initial model. After full fine-tuning it counts as a different base."""
    shape_of = cache(lambda name: ModelShape.of(resolve(name)))
    trained: dict[str, ModelShape] = {}
    amounts: dict[str, TokenCounts] = {}
    for stage, section in recipe.stages.items():
        config, sft_model = section.config, trained.get("sft") or shape_of(recipe.model)
        model = shape_of(section.model) if section.model else sft_model
        if section.data:
            data = count_tokens(section.kind, section.data, config)
        else:
            prompts = np.concatenate([amounts[name].prompts for name in ("sft", "reward") if name in amounts])
            data = TokenCounts(prompts, 0 * prompts, 0 * prompts)
        if not len(data.prompts):
            raise UserError(f"{stage}.data has no usable row.")
        amounts[stage] = data
        if config.lora:
            trained[stage] = replace(model, saved_lora=model.saved_lora or config.lora)
        else:
            trained[stage] = replace(model, base=stage)
        if stage not in POLICIES:
            yield Job(section.kind, config, model, data)
            continue
        rewards = [trained[name] if name in recipe.named("reward") else shape_of(name) for name in section.scorers]
        critic_init = next((rm for rm in rewards if rm.config.vocab_size == model.config.vocab_size), model)
        critic = critic_init if stage == "ppo" and config.critic == "separate" else None
        pretrain_data = count_tokens("sft", section.pretrain_data, config) if section.pretrain_data else None
        reference = shape_of(section.reference) if section.reference else sft_model
        yield Job(stage, config, model, data, reference, critic, rewards, pretrain_data)


def _suggestions(job: Job, hardware: Hardware) -> list[str]:
    """The minimal sets of changes that make a stage fit, mildest first."""
    config, limit = job.config, memory_limit(hardware)
    changes: dict[str, dict] = {
        "micro_batch_tokens: null": {"micro_batch_tokens": None},
        "precision: auto": {"precision": "auto"},
        "activation_checkpointing: true": {"activation_checkpointing": True},
        "lora: {rank: 16}": {"lora": config.lora or LoRA()},
        "quantize: 4bit": {"quantize": "4bit"},
    }
    if job.critic:
        changes["ppo.critic: head"] = {"critic": "head"}
    fitting: list[tuple[tuple[str, ...], float]] = []
    for chosen in (subset for count in range(1, len(changes) + 1) for subset in combinations(changes, count)):
        settings = {key: value for name in chosen for key, value in changes[name].items()}
        if "quantize" in settings and not (config.lora or "lora" in settings):
            continue
        changed = replace(job, config=replace(config, **settings), critic=None if "critic" in settings else job.critic)
        size = estimate_memory(changed, hardware).total
        if size <= limit and not any(set(smaller) < set(chosen) for smaller, _ in fitting):
            fitting.append((chosen, size))
    suggestions = [f"set {' and '.join(chosen)} ({size:.1f} GiB)" for chosen, size in fitting]
    if not config.lora and hardware.gpu_memory:
        counts = (2**n for n in range(1, MAX_GPUS.bit_length()) if 2**n >= hardware.gpus)
        if gpus := next((n for n in counts if estimate_memory(job, replace(hardware, gpus=n)).total <= limit), None):
            suggestions.append(f"shard over {gpus} such GPUs")
    return suggestions or ["choose a smaller model, a lower max_length or more memory"]
