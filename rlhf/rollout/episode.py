"""The episode: the one record of a sampled reply, from the sampler to the update, the guard and the logs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from rlhf.data.encoding import TokenSequence
from rlhf.rewards.scorer import Response

NOT_YET = np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Episode(Response):
    """A `prompt`, its parsed `reply` and its row's `columns`, with the following.

    T counts the policy's own tokens, which need not be adjacent. Each step fills its fields in with `replace`.
    """

    # From the sampler:
    ids: np.ndarray  # the prompt's tokens and the completion's, with its stop token
    loss_mask: np.ndarray  # true at the policy's own tokens
    sampler_log_probs: np.ndarray  # [T]
    group: int  # the same for all episodes of one prompt, over all ranks

    # From scoring:
    scores: Mapping[str, float] = field(default_factory=dict)  # unweighted, by each scorer's key
    policy_log_probs: np.ndarray = field(default_factory=NOT_YET.copy)  # [T] as the trainer computes them
    reference_log_probs: np.ndarray = field(default_factory=NOT_YET.copy)  # [T]
    hidden_states: Tensor | None = None  # [T, E] for a value head

    # From `shape_rewards`:
    outcome_reward: float = 0.0
    kl_penalty: np.ndarray = field(default_factory=NOT_YET.copy)  # [T]
    rewards: np.ndarray = field(default_factory=NOT_YET.copy)  # [T]

    # For the guard and the logs: reward, kl, length and so on.
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        """Whether it ended with a stop token, and not at max_new_tokens."""
        return not self.reply.cut_off

    @cached_property
    def sequence(self) -> TokenSequence:
        """As a model reads it. The output at position p predicts token p + 1."""
        return TokenSequence(self.ids, np.flatnonzero(self.loss_mask[1:]).astype(np.int32))

    def record(self) -> dict[str, Any]:
        """As the logs store it."""
        return {"reply": self.reply.text, **self.reply.fields, "finished": self.finished, **self.metrics}
