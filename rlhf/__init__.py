"""Supervised fine-tuning, a Bradley-Terry reward model, PPO and DPO."""

# Imported at first use (PEP 810), so that commands which need no torch start at once.
__lazy_modules__ = [
    *("rlhf.config", "rlhf.data.importing", "rlhf.data.source", "rlhf.evaluation.compare", "rlhf.evaluation.config"),
    *("rlhf.exporting.write", "rlhf.report.page", "rlhf.rewards.config", "rlhf.rewards.model"),
    *("rlhf.trainers.dpo", "rlhf.trainers.ppo", "rlhf.trainers.reward", "rlhf.trainers.sft"),
]

from rlhf.config import KL, DPOConfig, Guard, LoRA, PPOConfig, RewardConfig, SFTConfig, Split
from rlhf.data.importing import import_comparisons
from rlhf.data.source import DataSource
from rlhf.errors import UserError
from rlhf.evaluation.compare import compare
from rlhf.evaluation.config import CompareConfig
from rlhf.exporting.write import export
from rlhf.report.page import write_report
from rlhf.rewards.config import JudgeConfig, Reward
from rlhf.rewards.model import RewardModel
from rlhf.trainers.dpo import DPOTrainer
from rlhf.trainers.ppo import PPOTrainer
from rlhf.trainers.reward import RewardTrainer
from rlhf.trainers.sft import SFTTrainer
