"""What DPO and PPO share: a policy that moves away from a reference, and a judge of where it ends."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from rlhf.config import MIN_NEW_TOKENS, DPOConfig, PPOConfig
from rlhf.data.read import Data
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.models.folders import identity, read_config, read_notes, resolve, split_revision
from rlhf.models.preflight import check_weights, check_writes
from rlhf.models.saving import Model, by_name
from rlhf.models.tokenizers import load_tokenizer
from rlhf.rewards.scorer import Term, fingerprints, versions
from rlhf.rewards.sources import RewardLike, opened_early, term_of
from rlhf.runs.writer import INPUTS
from rlhf.trainers.base import Result, Trainer


class PolicyTrainer[C: DPOConfig | PPOConfig, Item, R: Result](Trainer[C, Item, R]):
    """
    Args:
        reference: What the KL is measured from. Default: `model`.
        judge: A reward that is never trained against, for the verdict and PPO's guard.
        reference_stand_in: As `stand_in`, for a reference that does not exist yet.
        reply_limit: The default `max_new_tokens`, where the model does not yet record one.
        options: `output`, `eval_data` and the others that every trainer takes.
    """

    def __init__(
        self,
        model: Model,
        data: Data,
        config: C | None = None,
        *,
        reference: Model | None = None,
        judge: RewardLike | None = None,
        reference_stand_in: str | None = None,
        reply_limit: int | None = None,
        **options: Any,
    ) -> None:
        self._judge = None if judge is None else opened_early(judge, config or self.config_type())
        self._reference, self._reply_limit = reference, reply_limit
        super().__init__(model, data, config, **options)
        width = read_config(self.pin(options.get("stand_in") or self.model)).get_text_config().hidden_size
        self.config = replace(self.config, learning_rate=self.config.learning_rate_for(width, self.chat))
        inputs = self.stage.folder / INPUTS
        self.reference = (
            self.model if reference is None else self.pin(by_name(reference, options.get("tokenizer"), inputs))
        )
        if self.reference != self.model:
            self._check_reference(reference_stand_in or self.reference)

    def complete_config(self, start: str) -> None:
        stored = self.earlier.get("config", {}).get("max_new_tokens")
        by_data = min(self._reply_limit or read_notes(start).get("reply_limit", 0), self.encoder.max_length * 3 // 4)
        tokens = self.config.max_new_tokens or stored or max(by_data, MIN_NEW_TOKENS)
        self.config = replace(self.config, max_new_tokens=tokens)

    def other_ancestors(self) -> list[str]:
        return [resolve(self._reference)] if isinstance(self._reference, str | os.PathLike) else []

    def _check_reference(self, name: str) -> None:
        check_weights(name)
        check_writes(name)
        if load_tokenizer(name).get_vocab() != self.encoder.tokenizer.get_vocab():
            raise UserError(f"the reference {name} has another tokenizer than the policy, so there is no KL.")

    @cached_property
    def judge(self) -> Term | None:
        return None if self._judge is None else term_of(self._judge, self.config)

    def inputs(self) -> dict[str, Any]:
        judge = self.judge and digest(*fingerprints([self.judge]))
        return super().inputs() | {
            "reference": identity(self.reference),
            "reference's commit": split_revision(self.reference)[1],
            "judge": judge,
            "judge's code or commit": self.judge and versions([self.judge]),
        }

    def load(self) -> tuple[Policy, Policy]:
        """The policy and the reference."""
        policy = Policy(self.model, self.encoder, self.dist, self.policy_config, train=True)
        return policy, Policy(self.reference, self.encoder, policy.dist, self.policy_config, train=False)
