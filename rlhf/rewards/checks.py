"""Whether a reward model that was trained here is fit to optimise against."""

from collections.abc import Sequence

from rlhf.errors import UserError
from rlhf.models.folders import is_calibrated
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scorer import Scorer, origins_of

PROMPT_KINDS = {True: "chat prompts", False: "raw text"}


def _trained_here(rewards: Sequence[Scorer]) -> list[RewardModel]:
    return [model for scorer in rewards for model in scorer.models if is_calibrated(model.metadata)]


def check_prompt_kind(name: str, reward_chat: bool, chat: bool) -> None:
    if reward_chat != chat:
        raw = "PPO's `data`" if reward_chat else "the `data` that the reward model is trained on"
        raise UserError(
            f"{name} learns from {PROMPT_KINDS[reward_chat]}, and PPO from {PROMPT_KINDS[chat]}. If the prompts are "
            f"questions, set `chat: true` inside {raw}, as in {{path: FILE, chat: true}}, and remove any "
            "`chat: false`. If they are text to continue, give them as strings and not as messages, and set "
            "`chat: false` for the whole recipe."
        )


def check_rewards(rewards: Sequence[Scorer], chat: bool, require_useful: bool) -> None:
    for model in _trained_here(rewards):
        check_prompt_kind(f"the reward model {model.name}", model.metadata["chat"], chat)
        held_out = model.metadata["held_out"]
        if require_useful and not held_out["beats_chance"]:
            accuracy = "it gets {accuracy:.0%} ({low:.0%} to {high:.0%}) of {pairs} held-out pairs"
            evidence = accuracy.format(**held_out) if held_out["pairs"] else "no held-out pair had a winner"
            raise UserError(
                f"PPO will not start: the reward model {model.name} cannot be told from chance; {evidence}. "
                "PPO would optimise noise.\n"
                "What helps: more comparisons, on more prompts; checking that the winners are not flipped or "
                "contradictory (`rlhf import` shows both); more reward.epochs or a larger reward.model.\n"
                "To train anyway, set ppo.require_useful_reward to false."
            )


def cautions(rewards: Sequence[Scorer], judge: Scorer | None) -> list[str]:
    """What the verdict must say about the scorers that it was measured by."""
    lines = []
    if judge and set(judge.origins) & set(origins_of(rewards)):
        lines.append("The judge is one of the training rewards, so it is no second opinion.")
    for model in _trained_here(rewards):
        if not model.metadata["held_out"]["beats_chance"]:
            lines.append("The reward model cannot be told from chance, so a win by it means nothing.")
        elif not model.metadata["held_out"]["beats_length"]:
            lines.append("The reward model does no better than length alone, so a win may only be a change of length.")
    return list(dict.fromkeys(lines))
