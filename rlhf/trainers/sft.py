"""Supervised fine-tuning: raise the likelihood of the assistant's tokens."""

from typing import Any

from rlhf.config import SFTConfig
from rlhf.console import working
from rlhf.engine.policy import Policy
from rlhf.runs.results import SFTResult
from rlhf.trainers.base import Trainer
from rlhf.trainers.imitation import Example, ReadsDemonstrations, held_out_loss, summed_loss, tokens_read
from rlhf.trainers.supervised import Objective, fit


class SFTTrainer(ReadsDemonstrations, Trainer[SFTConfig, Example, SFTResult]):
    """Fine-tunes a language model on questions and answers, conversations or plain text."""

    name, config_type, result_type = "sft", SFTConfig, SFTResult

    def run(self) -> dict[str, Any]:
        policy = Policy(self.model, self.encoder, self.dist, self.policy_config, train=True)
        held_out = self.splits.held_out[: self.config.eval_size]
        with working("sft: scoring held-out rows"):
            before = held_out_loss(policy, held_out)
        objective = Objective[Example](lambda examples, _: summed_loss(policy, examples)[None], tokens_read)
        fit(policy, self.splits.train, objective, self.config, self.stage)
        with policy.unsharded(saving=True):
            self.stage.save_model(
                lambda folder: policy.save(folder, chat=self.chat, reply_limit=self.prepared.reply_limit)
            )
        with working("sft: scoring held-out rows"):
            after = held_out_loss(policy, held_out)
        return {"rows": len(held_out), **after, **{f"{name}_before": figure for name, figure in before.items()}}
