"""Whether a reward model that was trained here is fit to optimise against."""

from collections.abc import Sequence

from rlhf.errors import UserError
from rlhf.models.folders import is_calibrated
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scorer import Term, origins_of

KINDS = {True: "chat prompts", False: "raw text"}


def _trained_here(terms: Sequence[Term]) -> list[RewardModel]:
    return [model for term in terms for model in term.models if is_calibrated(model.notes)]


def check_kinds(name: str, reward_chat: bool, chat: bool) -> None:
    if reward_chat != chat:
        raw = "PPO's `data`" if reward_chat else "the `data` that the reward model is trained on"
        raise UserError(
            f"{name} learns from {KINDS[reward_chat]}, and PPO from {KINDS[chat]}. If the prompts are questions, set "
            f"`chat: true` inside {raw}, as in {{path: FILE, chat: true}}, and remove any `chat: false`. If they are "
            "text to continue, give them as strings and not as messages, and set `chat: false` for the whole recipe."
        )


def check_rewards(terms: Sequence[Term], chat: bool, require_useful: bool) -> None:
    for model in _trained_here(terms):
        check_kinds(f"the reward model {model.name}", model.notes["chat"], chat)
        held_out = model.notes["held_out"]
        if require_useful and not held_out["beats_chance"]:
            evidence = "no held-out pair had a winner to test it on"
            if held_out["pairs"]:
                evidence = "it gets {accuracy:.0%} ({low:.0%} to {high:.0%}) of {pairs} held-out pairs".format(
                    **held_out
                )
            raise UserError(
                f"PPO will not start: the reward model {model.name} cannot be told from chance; {evidence}. "
                "PPO would optimise noise.\n"
                "What helps: more comparisons, on more prompts; checking that the winners are not flipped or "
                "contradictory (`rlhf import` shows both); more reward.epochs or a larger reward.model.\n"
                "To go on anyway, set ppo.require_useful_reward to false."
            )


def cautions(terms: Sequence[Term], judge: Term | None) -> list[str]:
    """What the verdict must say about the reward that it was measured by."""
    trained_against = bool(judge and set(judge.origins) & set(origins_of(terms)))
    remarks = ["The judge is one of the training rewards, so it is no second opinion."] * trained_against + [
        "The reward model does no better than length alone, so a win may only be a change of length."
        if model.notes["held_out"]["beats_chance"]
        else "The reward model cannot be told from chance, so a win by it means nothing."
        for model in _trained_here(terms)
        if not (model.notes["held_out"]["beats_chance"] and model.notes["held_out"]["beats_length"])
    ]
    return list(dict.fromkeys(remarks))
