"""A PPO stage in format 1 stored the defaults of its time, which it keeps."""

import json
from dataclasses import replace
from typing import Any

from rlhf.config import PPOConfig
from rlhf.engine.shortcuts import tell_once

DEFAULTS = {"critic": "separate", "critic_warmup": 2, "warmup": 0.05, "sibling_baseline": False}


def as_in_format_1(config: PPOConfig, stored: dict[str, Any]) -> PPOConfig:
    """A setting that was at its default then, and is at today's now, has not been changed by the user."""
    today = PPOConfig()
    kept: dict[str, Any] = {
        key: value
        for key, value in DEFAULTS.items()
        if stored.get(key, value) == value and getattr(config, key) == getattr(today, key)
    }
    if changed := [f"{key}: {json.dumps(value)}" for key, value in kept.items() if value != getattr(config, key)]:
        tell_once(
            f"ppo: this stage keeps the defaults that it began with ({', '.join(changed)}); `--from ppo` redoes it."
        )
    return replace(config, **kept)  # where a learning_rate of null means what it does in SFT
