"""Each stage's result, as metrics and in words."""

from collections.abc import Mapping
from typing import Any

from rlhf.config import estimator_name
from rlhf.runs.folder import StageFolder
from rlhf.runs.results.base import Result, RewardResult, SFTResult, share_range
from rlhf.runs.results.policy import DPOResult, PPOResult
from rlhf.stages import STAGES

RESULTS: dict[str, type[Result]] = {stage: globals()[f"{kind.prefix}Result"] for stage, kind in STAGES.items()}


def title_of(stage: StageFolder) -> str:
    """Without a critic, the `ppo` stage is known by its estimator."""
    settings = stage.settings()
    if settings["config"].get("critic") == "none":
        return estimator_name("none", settings["config"]["estimator"]).upper()
    return RESULTS[settings["stage"]].title


def methods_in_words(methods: Mapping[str, Any]) -> list[str]:
    """Which method leads, and then each one's wins."""
    first, *others = methods["models"]
    best, second = methods["ratings"][:2]
    by = f"By {methods['judge']['name']}, on {methods['prompts']['kept']:,} held-out prompts,"
    close = best["low"] <= second["high"]
    lines = [f"{by} {best['name']} leads" + (f", but not clearly ahead of {second['name']}." if close else ".")]
    for each in others:
        wins = share_range(*(each["wins"][key] for key in ("win_rate", "low", "high")))
        lines.append(f"Against {first['name']}, {each['name']} wins {wins}, at a KL of {each['kl'] or 0:.1f}.")
    return lines + methods["notes"]
