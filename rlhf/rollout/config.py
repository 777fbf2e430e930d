"""The sampling settings of `rlhf chat`, `sample` and `compare`. No torch is needed to read them."""

from dataclasses import dataclass
from typing import Any

from rlhf.config import check_template_kwargs
from rlhf.validation import Validated, bounded


@dataclass(frozen=True, kw_only=True)
class ReplyConfig(Validated):
    """How replies are sampled."""

    max_new_tokens: int | None = bounded(None, ge=1)
    """Maximum tokens in a reply. Default: what the last model's PPO run had, or 256."""
    max_length: int = bounded(4096, ge=1)
    """Maximum tokens in a prompt and its reply together. The model's own limit applies if it is lower."""
    temperature: float | None = bounded(None, gt=0)
    """Divides the logits. Default: what the last model's PPO run had, or 1."""
    seed: int = bounded(0, ge=0)
    """Seeds the sampling."""
    system: str | None = None
    """A system prompt in place of the one that each model was trained with."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Such as '{enable_thinking: false}', in place of those that each model was trained with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_template_kwargs(self.chat_template_kwargs)


@dataclass(frozen=True, kw_only=True)
class SampleConfig(ReplyConfig):
    """How replies to a file of prompts are sampled."""

    samples: int | None = bounded(None, ge=1)
    """Replies from each model to each prompt. Default: 1, or 2 from a single model in `rlhf sample`."""
    chat: bool | None = None
    """If false, plain prompts are raw text to continue. Default: as the models were trained."""
