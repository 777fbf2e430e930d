"""What DPO and PPO share: the reference, the judge, the final verdict, and defaults that depend on the model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rlhf.config import MIN_NEW_TOKENS
from rlhf.data.encoding import EncodedPrompt
from rlhf.data.read import Data
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.evaluation.evaluator import Table
from rlhf.evaluation.held_out import HeldOutEvaluation, verdict_metrics
from rlhf.jsonvalues import digest
from rlhf.models.folders import base_of, identity, read_metadata, split_revision
from rlhf.models.names import short_names
from rlhf.models.preflight import check_is_language_model, check_weights
from rlhf.models.saving import Model, resolve_or_save
from rlhf.models.tokenizers import load_tokenizer, position_limit
from rlhf.rewards.scorer import Scorer, fingerprints, versions
from rlhf.rewards.sources import ScorerLike, open_judge
from rlhf.trainers.base import Trainer


class PolicySetup:
    def __init__(
        self,
        trainer: Trainer,
        reference: Model | None,
        start: Model | None,
        judge: ScorerLike | None,
        tokenizer: Any,
        prompts: Data = (),
    ) -> None:
        self.model, self.encoder, self.dist, self.config = trainer.model, trainer.encoder, trainer.dist, trainer.config
        self.stage, self.given_start = (
            trainer.stage,
            start and trainer.pin(resolve_or_save(start, tokenizer, trainer.stage.inputs)),
        )
        self.given_judge = None if judge is None else trainer.context.open_judge(judge, self.config, prompts)
        given = self.model if reference is None else resolve_or_save(reference, tokenizer, trainer.stage.inputs)
        self.reference = trainer.pin(given)
        if self.reference != self.model:
            check_weights(name := trainer.context.pending.get(self.reference, self.reference))
            check_is_language_model(name)
            if load_tokenizer(name).get_vocab() != self.encoder.tokenizer.get_vocab():
                raise UserError(f"the reference {name} has another tokenizer than the policy, so there is no KL.")

    @cached_property
    def judge(self) -> Scorer | None:
        return None if self.given_judge is None else open_judge(self.given_judge, self.config)

    def inputs(self) -> dict[str, Any]:
        return {
            "reference": identity(self.reference),
            "reference's commit": split_revision(self.reference)[1],
            "judge": self.judge and digest(*fingerprints([self.judge])),
            "judge's code or commit": self.judge and versions([self.judge]),
        }

    def load(self, config: Any) -> tuple[Policy, Policy]:
        """The policy and the reference, in one precision."""
        policy = Policy(self.model, self.encoder, self.dist, config, train=True)
        return policy, Policy(self.reference, self.encoder, policy.dist, config, train=False)

    def verdict(
        self, evaluation: HeldOutEvaluation, prompts: Sequence[EncodedPrompt], config: Any
    ) -> tuple[Table, dict[str, Any]]:
        """The final evaluation against the reference and the untouched model: its episodes and its metrics."""
        evaluator, tokenizer, start, other = evaluation.evaluator, self.encoder.tokenizer, self._start(), None
        if start not in (None, self.reference) and prompts and evaluator.scorers:
            other = Policy(start, self.encoder, evaluation.reference.dist, config, train=False)
        chat = any(not isinstance(each.prompt, str) for each in prompts)
        room = position_limit(self.model, tokenizer) - max((len(each.ids) for each in prompts), default=0)
        limit = min(config.eval_max_new_tokens or evaluation.params.max_new_tokens * (4 if chat else 1), room)
        table = evaluation.for_verdict(prompts, other, limit, self.stage)
        names = {
            role: short_names([name])[0] for role, name in (("reference", self.reference), ("start", start)) if name
        }
        about = {"max_new_tokens": limit, "models": names, "scorers": evaluator.descriptions()}
        return table, verdict_metrics(table, bool(evaluator.pairwise), start == self.reference) | about

    def _start(self) -> str | None:
        """The untouched model. By default it is the base under this package's adapters, if there is one."""
        start = self.given_start or self.model
        while not self.given_start and read_metadata(start):
            if start == (start := base_of(start)):
                return None
        return start if load_tokenizer(start).get_vocab() == self.encoder.tokenizer.get_vocab() else None


def with_max_new_tokens(trainer: Trainer) -> Any:
    """The config with its default filled in: the stored one, or else one that suits the replies in the run's data."""
    limit = trainer.context.reply_limit or read_metadata(trainer.stand_in).get("reply_limit", 0)
    by_data = max(min(limit, trainer.encoder.max_length * 3 // 4), MIN_NEW_TOKENS)
    stored = trainer.stored.get("config", {}).get("max_new_tokens")
    return replace(trainer.config, max_new_tokens=trainer.config.max_new_tokens or stored or by_data)
