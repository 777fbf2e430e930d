"""The one list of stages, in the order that they run. It imports nothing, so that the command line can read it."""

from typing import NamedTuple


class StageKind(NamedTuple):
    prefix: str  # of its classes' names: SFTConfig, SFTTrainer, SFTResult
    reader: str  # the function in `rlhf.data.read` for its data
    summary: str
    moves_from_reference: bool = False  # such stages are siblings: each starts from SFT, and none from another


STAGES = {
    "sft": StageKind("SFT", "read_demonstrations", "fine-tune on questions and answers"),
    "reward": StageKind("Reward", "read_comparisons", "train a reward model on comparisons"),
    "dpo": StageKind("DPO", "read_comparisons", "optimise the policy on comparisons directly", True),
    "ppo": StageKind("PPO", "read_prompt_rows", "optimise the policy against rewards", True),
}
POLICIES = tuple(name for name, kind in STAGES.items() if kind.moves_from_reference)


def later_than(stage: str) -> list[str]:
    """The stages that may depend on this one."""
    return [] if stage in POLICIES else list(STAGES)[list(STAGES).index(stage) + 1 :]
