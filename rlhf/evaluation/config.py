"""The settings of `rlhf compare`, and of a recipe's `compare`. No torch is needed to read them."""

from dataclasses import dataclass

from rlhf.errors import UserError
from rlhf.rollout.config import SampleConfig
from rlhf.validation import Validated, bounded


@dataclass(frozen=True, kw_only=True)
class CompareConfig(SampleConfig):
    """How models are compared."""

    held_out: bool = True
    """Leave out the prompts that a model or the judge is known to have been trained on."""
    limit: int = bounded(500, ge=1)
    """Maximum prompts to use. They are chosen by hash, so the file's order does not matter."""
    best_of: int | None = bounded(None, ge=2)
    """Also compare the first model's best of this many replies, by the reward."""
    toxicity: bool = False
    """Also report how toxic the replies are."""
    toxicity_model: str = "unitary/toxic-bert"
    """The classifier for that, which needs a label named toxic."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.toxicity_model != CompareConfig.toxicity_model and not self.toxicity:
            raise UserError("--toxicity-model is an option of --toxicity, which is not given.")


@dataclass(frozen=True, kw_only=True)
class MethodsConfig(Validated):
    """How a run's methods are compared with each other at its end."""

    best_of: int | None = bounded(4, ge=2)
    """Also compare the best of this many of the SFT model's replies, by the reward; null leaves that out."""
    limit: int = bounded(256, ge=1)
    """Maximum held-out prompts."""
    samples: int = bounded(1, ge=1)
    """Replies from each method to each prompt."""
