"""Supervised fine-tuning: minimise the negative log-likelihood of the assistant's tokens."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.config import SFTConfig
from rlhf.console import working
from rlhf.data.read import Data
from rlhf.engine.policy import LOG_PROB, Policy
from rlhf.evaluation.metrics import perplexity
from rlhf.models.saving import Model
from rlhf.runs.results.base import SFTResult
from rlhf.trainers.base import RunContext, Trainer
from rlhf.trainers.datasets import Demonstrations, Example
from rlhf.trainers.supervised import Objective, fit, lowest_loss, sequences_of


class SFTTrainer(Trainer[SFTConfig, SFTResult]):
    """Fine-tunes a language model on questions and answers, conversations or plain text."""

    name, config_type = "sft", SFTConfig

    def __init__(
        self,
        model: Model,
        data: Data,
        config: SFTConfig | None = None,
        *,
        output: str | os.PathLike | None = None,
        eval_data: Data | None = None,
        tokenizer: Any = None,
        context: RunContext | None = None,
    ) -> None:
        super().__init__(model, config, output, tokenizer, context)
        self.prepare(Demonstrations(self.encoder, self.config), data, eval_data)

    def run(self) -> dict[str, Any]:
        policy = Policy(self.model, self.encoder, self.dist, self.policy_config, train=True)
        held_out = self.splits.held_out[: self.config.eval_size]
        before = held_out_loss(policy, held_out)
        objective = Objective[Example](lambda examples, _: summed_loss(policy, examples)[None], loss_tokens)
        selector = lowest_loss(policy, self.splits, self.config, self.stage, partial(held_out_loss, policy))
        checkpoint = fit(policy, self.splits.train, objective, self.config, self.stage, selector)
        self.save_model(policy, reply_limit=self.data.reply_limit)
        after = held_out_loss(policy, held_out)
        before = {f"{name}_before": value for name, value in before.items()}
        return {"rows": len(held_out), **after, **before, "checkpoint": checkpoint}


def summed_loss(policy: Policy, examples: Sequence[Example]) -> Tensor:
    return -policy.log_probs(sequences_of(examples))[:, LOG_PROB].sum()


def loss_tokens(examples: Sequence[Example]) -> int:
    return sum(len(sequence.output_positions) for sequence in sequences_of(examples))


def held_out_loss(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    if not examples:
        return {}
    with working("scoring held-out rows"):
        log_prob = sum(policy.sequence_log_probs_of(sequences_of(policy.dist.local_slice(examples))))
    loss = -policy.dist.all_reduce(torch.tensor([float(log_prob)])).item() / loss_tokens(examples)
    return {"loss": loss, "perplexity": perplexity(loss)}
