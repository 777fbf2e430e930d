"""A PPO stage in format 1 stored the defaults of its time, which it keeps."""

from dataclasses import replace
from typing import Any

from rlhf.config import PPOConfig

DEFAULTS = {"critic": "separate", "critic_warmup": 2, "warmup": 0.05, "sibling_baseline": False}


def as_in_format_1(config: PPOConfig, stored: dict[str, Any]) -> PPOConfig:
    """A setting that was at its default then, and is at today's now, has not been changed by the user."""
    today = PPOConfig()
    kept: dict[str, Any] = {
        key: value
        for key, value in DEFAULTS.items()
        if stored.get(key, value) == value and getattr(config, key) == getattr(today, key)
    }
    return replace(config, **kept)  # where a learning_rate of null still means what it means in the other stages
