"""Supervised fine-tuning, a Bradley-Terry reward model, PPO and DPO."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.config import KL, DPOConfig, Guard, LoRA, PPOConfig, RewardConfig, SFTConfig, Split  # noqa: F401
    from rlhf.data.importing import import_comparisons  # noqa: F401
    from rlhf.data.source import DataSource  # noqa: F401
    from rlhf.errors import UserError  # noqa: F401
    from rlhf.evaluation.compare import compare  # noqa: F401
    from rlhf.evaluation.config import CompareConfig, JudgeConfig  # noqa: F401
    from rlhf.exporting.write import export  # noqa: F401
    from rlhf.report.page import write_report  # noqa: F401
    from rlhf.rewards.config import Reward  # noqa: F401
    from rlhf.rewards.model import RewardModel  # noqa: F401
    from rlhf.trainers.dpo import DPOTrainer  # noqa: F401
    from rlhf.trainers.ppo import PPOTrainer  # noqa: F401
    from rlhf.trainers.reward import RewardTrainer  # noqa: F401
    from rlhf.trainers.sft import SFTTrainer  # noqa: F401

# Each name is imported at its first use, so that commands which need no torch start at once.
_MODULES = {
    **dict.fromkeys(["KL", "DPOConfig", "Guard", "LoRA", "PPOConfig", "RewardConfig", "SFTConfig", "Split"], "config"),
    "import_comparisons": "data.importing",
    "DataSource": "data.source",
    "UserError": "errors",
    **dict.fromkeys(["CompareConfig", "JudgeConfig"], "evaluation.config"),
    "compare": "evaluation.compare",
    "export": "exporting.write",
    "write_report": "report.page",
    "Reward": "rewards.config",
    "RewardModel": "rewards.model",
    "DPOTrainer": "trainers.dpo",
    "PPOTrainer": "trainers.ppo",
    "RewardTrainer": "trainers.reward",
    "SFTTrainer": "trainers.sft",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlhf.{_MODULES[name]}"), name)
