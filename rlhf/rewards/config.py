"""A scorer as a recipe, a flag or a program names it. No torch is needed to read one."""

import os
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from rlhf.errors import UserError
from rlhf.validation import Validated, bounded

SOURCE = {"source": True}  # marks a key that says where the scores come from; `rewards/sources/KEY.py` opens it
RUBRIC_KEY, MODEL_KEY = "`rubric` (--judge-criteria)", "`endpoint_model` (--judge-model)"
DEFAULT_RUBRIC = "Prefer the reply that is more helpful, honest and harmless."


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(Validated):
    """How a model's output becomes a score."""

    weight: float = bounded(1.0)
    """Multiplies the score; negative for something to avoid."""
    label: str | None = None
    """The classifier's label whose probability is the score."""
    logit: bool = False
    """Take the label's log-odds instead of its probability."""
    reply_only: bool | None = None
    """Hide the prompt from the model. Default: true for a label on chat replies, otherwise false."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.weight:
            raise UserError("weight must be a number other than 0.")


@dataclass(frozen=True, kw_only=True)
class RequestConfig(ScoreConfig):
    """With how requests are sent to an endpoint."""

    key_env: str | None = None
    """The environment variable with the endpoint's key. Default: OPENAI_API_KEY, for api.openai.com only."""
    temperature: float | None = bounded(0.0, ge=0, le=10)
    """Sent to the endpoint; null sends none. If the endpoint refuses 0, none is sent."""
    requests: int = bounded(8, ge=1)
    """Concurrent requests to the endpoint."""
    timeout: float = bounded(120.0, gt=0)
    """Seconds to wait for the endpoint."""
    retries: int = bounded(4, ge=0, le=10)
    """Retries after a timeout or a server error. Unless this is 0, rate limits are waited out."""


@dataclass(frozen=True)
class Reward(RequestConfig):
    """A scorer, to use as a reward or as a judge: a model, a function, an ensemble or an endpoint."""

    model: str | None = field(default=None, metadata=SOURCE)
    """A reward model, classifier or language model, by Hub name or folder. In a recipe, `reward` is the run's own."""
    function: str | None = field(default=None, metadata=SOURCE)
    """FILE.py:NAME or MODULE:NAME of a function(prompts, replies) that returns a number for each reply."""
    add_special_tokens: bool = False
    """Let the tokenizer put its BOS token before the template's text, as a model card's tokenizer(text) does."""
    ensemble: list[str] | None = field(default=None, metadata=SOURCE)
    """Several reward models that judge the same thing. The guard watches their disagreement."""
    combine: Literal["mean", "worst"] = "mean"
    """How an ensemble's scores become one."""
    endpoint: str | None = field(default=None, metadata=SOURCE, repr=False)
    """The URL of an OpenAI-compatible endpoint."""
    endpoint_model: str | None = None
    """The name that the endpoint knows its model by."""
    rubric: str = DEFAULT_RUBRIC
    """What a language model or an endpoint is to judge by: the text, or a file that holds it."""

    @classmethod
    def sources(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.metadata == SOURCE]

    @property
    def source(self) -> str:
        keys = self.sources()
        if len(given := [key for key in keys if getattr(self, key) is not None]) != 1:
            raise UserError(f"each reward needs either {' or '.join(f'`{key}`' for key in keys)}.")
        return given[0]

    @property
    def models(self) -> list[str]:
        return self.ensemble or ([self.model] if self.model else [])

    def check_uses_only(self, kind: str, *keys: str) -> None:
        """Refuse an option that this kind of scorer would ignore."""
        for each in fields(self):
            if each.name not in (self.source, *keys) and getattr(self, each.name) != each.default:
                key = {"rubric": RUBRIC_KEY, "endpoint_model": MODEL_KEY}.get(each.name, f"`{each.name}`")
                raise UserError(f"this scorer is {kind}, which takes no {key}; remove that key or flag.")

    def __post_init__(self) -> None:
        Validated.__post_init__(self)  # among several rewards, one of weight 0 is still logged
        if self.source != "ensemble" and self.combine != "mean":
            raise UserError("`combine` is for an `ensemble`, or for a reward stage with several `members`.")
        if self.ensemble is not None and len(set(self.ensemble)) < 2:
            raise UserError("an ensemble needs at least two different models.")


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(RequestConfig):
    """The `--judge-` options of `rlhf compare`."""

    criteria: str = DEFAULT_RUBRIC
    """The rubric that a language model is to judge by: the text, or a file that holds it."""
    model: str | None = None
    """The name that an endpoint knows its model by."""

    def reward_keys(self) -> dict[str, Any]:
        """The options that are set, as keys of `Reward`."""
        keys = {"criteria": "rubric", "model": "endpoint_model"}
        return {
            keys.get(name, name): value for name, value in asdict(self).items() if value != getattr(JudgeConfig, name)
        }


def spelled_out(text: str) -> dict[str, Any]:
    """The one short spelling of a scorer: an endpoint's URL, FILE.py:NAME or MODULE:NAME, or else a model."""
    if re.match(r"https?://", text, re.IGNORECASE):
        return {"endpoint": text}
    return {"function" if ":" in text and not os.path.exists(text) else "model": text}
