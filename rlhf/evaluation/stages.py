"""A stored stage's title and result, for the pages that describe a run."""

from rlhf.evaluation.ppo_result import PPOResult
from rlhf.evaluation.results import Result, RewardResult, SFTResult

TITLES = {"sft": "Supervised fine-tuning", "reward": "Reward model", "ppo": "PPO"}
RESULTS: dict[str, type[Result]] = {"sft": SFTResult, "reward": RewardResult, "ppo": PPOResult}
