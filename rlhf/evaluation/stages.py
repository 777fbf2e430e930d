"""Each stored stage's result, for the pages that describe a run."""

from rlhf.evaluation.dpo_result import DPOResult
from rlhf.evaluation.ppo_result import PPOResult
from rlhf.evaluation.results import Result, RewardResult, SFTResult
from rlhf.stored import StoredStage

RESULTS: dict[str, type[Result]] = {"sft": SFTResult, "reward": RewardResult, "dpo": DPOResult, "ppo": PPOResult}


def title_of(stage: StoredStage) -> str:
    """Without a critic, the `ppo` stage is known by its estimator."""
    settings = stage.settings()
    if settings["config"].get("critic") == "none":
        return (settings["config"]["estimator"] or "rloo").upper()
    return RESULTS[settings["stage"]].title
