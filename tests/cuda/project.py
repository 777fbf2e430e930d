"""Say what this machine has, and write a tiny model, data and a recipe to the working folder for check.py."""

import platform
from importlib.metadata import distributions
from pathlib import Path

import torch

from rlhf.models.folders import silence_libraries
from tests import tiny

LIBRARIES = ("torch", "triton", "transformers", "peft", "accelerate", "bitsandbytes")
RECIPE = """model: ./base
output: run
sft: {data: answers.jsonl, learning_rate: 1e-2, epochs: 2}
reward: {data: votes.jsonl, learning_rate: 1e-2, epochs: 2}
ppo: {iterations: 4, max_new_tokens: 20, guard: {replies: 16}}
"""

if __name__ == "__main__":
    versions = {each.name: each.version for each in distributions()}
    print(f"Python {platform.python_version()},", ", ".join(f"{name} {versions.get(name)}" for name in LIBRARIES))
    gpus = [torch.cuda.get_device_name(at) for at in range(torch.cuda.device_count())]
    print("GPUs:", ", ".join(gpus + ["Apple's"] * torch.mps.is_available()) or "none, so this is only a rehearsal")
    with silence_libraries():
        tiny.save_model(Path("base"))
    tiny.write_rows(Path("answers.jsonl"), tiny.questions(200))
    tiny.write_rows(Path("votes.jsonl"), tiny.pairs(200))
    Path("recipe.yaml").write_text(RECIPE)
