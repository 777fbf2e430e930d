"""What a run's folder holds, as results and in words, for the pages that describe it."""

from collections.abc import Mapping
from typing import Any

from rlhf.config import estimator_name
from rlhf.runs.dpo_result import DPOResult
from rlhf.runs.ppo_result import PPOResult
from rlhf.runs.results import Result, RewardResult, SFTResult, share_range
from rlhf.runs.folder import STAGES, StageFolder

RESULTS: dict[str, type[Result]] = dict(zip(STAGES, (SFTResult, RewardResult, DPOResult, PPOResult), strict=True))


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
