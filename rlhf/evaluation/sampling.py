"""Replies from several models to the same prompts, for people to judge."""

import gc
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlhf.config import SampleConfig, SharedConfig
from rlhf.console import progress
from rlhf.data.encoding import Encoder
from rlhf.data.records import Candidates, Prompt, Reply
from rlhf.data.tally import Tally
from rlhf.engine.machine import Machine
from rlhf.engine.policy import Policy
from rlhf.engine.sampler import sample
from rlhf.errors import UserError
from rlhf.evaluation.held_out import reply_text
from rlhf.models.folders import resolve
from rlhf.models.tokenizers import load_encoder

STREAM = 2  # keeps these draws apart from PPO's
CPU_REPLIES, GPU_REPLIES = 64, 512  # in one batch


def sample_candidates(
    models: Sequence[str], prompts: Sequence[Prompt], config: SampleConfig, tally: Tally
) -> list[Candidates]:
    """Every model answers every prompt that fits them all. The models are loaded one after another."""
    machine, samples = Machine(), config.samples or (2 if len(models) == 1 else 1)
    folders = [resolve(model) for model in models]
    encoders = [load_encoder(folder, config.max_length, config.system) for folder in folders]
    kept, ids = _fitting(prompts, encoders, config.max_new_tokens, tally)
    size = max(1, (CPU_REPLIES if machine.device.type == "cpu" else GPU_REPLIES) // samples)
    shared = SharedConfig(chat=not isinstance(kept[0], str))
    replies: list[list[Reply]] = [[] for _ in kept]
    for number, name in enumerate(short_names(models)):
        policy = Policy(folders[number], encoders[number], machine, shared, train=False)
        # Prompts of like length go together, so that the cache holds little padding.
        order = sorted(range(len(kept)), key=lambda at: len(ids[at][number]))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        with progress(name, len(batches)) as advance:
            for batch in batches:
                keys, rows = [(config.seed, STREAM, number, at) for at in batch], [ids[at][number] for at in batch]
                for n, each in enumerate(
                    sample(policy, rows, keys, samples, config.max_new_tokens, config.temperature)
                ):
                    replies[batch[n // samples]].append(Reply(reply_text(kept[batch[n // samples]], each), name))
                advance("")
        del policy
        gc.collect()
    return [Candidates(prompt, tuple(each)) for prompt, each in zip(kept, replies, strict=True)]


def _fitting(
    prompts: Sequence[Prompt], encoders: Sequence[Encoder], reply_tokens: int, tally: Tally
) -> tuple[list[Prompt], list[list[list[int]]]]:
    kept, ids = [], []
    for prompt in prompts:
        rows, shortened = zip(*(encoder.fit_prompt(prompt, reply_tokens) for encoder in encoders), strict=True)
        if None in rows:
            tally.drop("no room for --max-new-tokens within --max-length")
        else:
            kept.append(prompt)
            ids.append(list(rows))
            tally.shortened += any(shortened)
    if not kept:
        raise UserError(f"no prompt is left: {tally}.")
    return kept, ids


def short_names(models: Sequence[str]) -> list[str]:
    """A Hub model's name, or a folder's last two parts: `support/ppo`. The run's name keeps two rounds apart."""
    names = []
    for model in models:
        path = Path(resolve(model))
        path = path.parent if path.name == "model" else path
        names.append("/".join(path.parts[-2:]) if path.is_absolute() else model)
    counts = Counter(names)
    return [model if counts[name] > 1 else name for model, name in zip(models, names, strict=True)]
