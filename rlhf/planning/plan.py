"""A recipe's stages on some hardware: what each takes, whether it fits, and what to change if not."""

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
from rlhf.planning.amounts import Amount, amount_of
from rlhf.planning.costs import GIB, Hardware, Job, memory_of, work_of
from rlhf.planning.shapes import Shape
from rlhf.recipe.sections import Recipe
from rlhf.stages import POLICIES

MOST_GPUS = 1024


@dataclass(frozen=True)
class StagePlan:
    steps: int
    tokens: int
    flops: float
    memory: float  # GiB on each device
    parts: dict[str, float]  # the same by use
    fits: bool
    ways_out: list[str]


def plan(recipe: Recipe, hardware: Hardware) -> dict[str, StagePlan]:
    plans = {}
    for stage, job in zip(recipe.stages, _jobs(recipe), strict=True):
        parts, (steps, tokens, flops) = memory_of(job, hardware), work_of(job)
        total = float(sum(parts.values())) / GIB
        fits = total <= limit_of(hardware)
        in_gib = {use: size / GIB for use, size in parts.items()}
        plans[stage] = StagePlan(
            steps, int(tokens), flops, total, in_gib, fits, [] if fits else _ways_out(job, hardware)
        )
    return plans


def hardware_of(gpu_memory: float | None, gpus: int) -> Hardware:
    """These cards; or with no size given, this machine's own, or else its CPU."""
    if gpu_memory:
        return Hardware(gpu_memory, gpus)
    if torch.cuda.is_available():
        return Hardware(torch.cuda.get_device_properties(0).total_memory / GIB, gpus)
    if gpus > 1:
        raise UserError("--gpus needs --gpu-memory, since this machine has no GPU.")
    device = torch.device("mps" if torch.mps.is_available() else "cpu")  # a Mac's GPU shares main memory
    return Hardware(dtype=best_dtype(device), workers=cpu_workers(device))


def limit_of(hardware: Hardware) -> float:
    return hardware.gpu_memory or psutil.virtual_memory().total / GIB


def _gib(job: Job, hardware: Hardware) -> float:
    return float(sum(memory_of(job, hardware).values())) / GIB


def _jobs(recipe: Recipe) -> Iterator[Job]:
    """A tuned stage has the shape of the model that it began from; with all its weights tuned, it is another base."""
    shape_of = cache(lambda name: Shape.of(resolve(name)))
    made: dict[str, Shape] = {}
    amounts: dict[str, Amount] = {}
    for stage, section in recipe.stages.items():
        config, tuned = section.config, made.get("sft") or shape_of(recipe.model)
        model = shape_of(section.model) if section.model else tuned
        if section.data:
            amount = amount_of(section.kind, section.data, config)
        else:
            prompts = np.concatenate([each.prompts for name, each in amounts.items() if name in ("sft", "reward")])
            amount = Amount(prompts, 0 * prompts, 0 * prompts)
        if not len(amount.prompts):
            raise UserError(f"{stage}.data has no usable row.")
        amounts[stage] = amount
        made[stage] = (
            replace(model, own_lora=model.own_lora or config.lora) if config.lora else replace(model, base=stage)
        )
        if stage not in POLICIES:
            yield Job(section.kind, config, model, amount)
            continue
        rewards = [made[name] if name in recipe.named("reward") else shape_of(name) for name in section.scorers]
        guide = next((each for each in rewards if each.config.vocab_size == model.config.vocab_size), model)
        critic = guide if stage == "ppo" and config.critic == "separate" else None
        mix = amount_of("sft", section.pretrain_data, config) if section.pretrain_data else None
        yield Job(
            stage,
            config,
            model,
            amount,
            shape_of(section.reference) if section.reference else tuned,
            critic,
            rewards,
            mix,
        )


def _ways_out(job: Job, hardware: Hardware) -> list[str]:
    """The fewest changes that make a stage fit; the mildest come first."""
    config, limit = job.config, limit_of(hardware)
    changes: dict[str, dict] = {
        "micro_batch_tokens: null": {"micro_batch_tokens": None},
        "precision: auto": {"precision": "auto"},
        "activation_checkpointing: true": {"activation_checkpointing": True},
        "lora: {rank: 16}": {"lora": config.lora or LoRA()},
        "quantize: 4bit": {"quantize": "4bit"},
    }
    if job.critic:
        changes["ppo.critic: head"] = {"critic": "head"}
    ways: list[tuple[tuple[str, ...], float]] = []
    for chosen in (each for count in range(1, len(changes) + 1) for each in combinations(changes, count)):
        settings = {key: value for name in chosen for key, value in changes[name].items()}
        if "quantize" in settings and not (config.lora or "lora" in settings):
            continue
        changed = replace(job, config=replace(config, **settings), critic=None if "critic" in settings else job.critic)
        if (size := _gib(changed, hardware)) <= limit and not any(set(way) < set(chosen) for way, _ in ways):
            ways.append((chosen, size))
    found = [f"set {' and '.join(chosen)} ({size:.1f} GiB)" for chosen, size in ways]
    if not config.lora and hardware.gpu_memory:
        counts = (2**n for n in range(1, MOST_GPUS.bit_length()) if 2**n >= hardware.gpus)
        if gpus := next((n for n in counts if _gib(job, replace(hardware, gpus=n)) <= limit), None):
            found.append(f"shard over {gpus} such GPUs")
    return found or ["choose a smaller model, a lower max_length or more memory"]
