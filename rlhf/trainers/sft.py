"""Supervised fine-tuning: raise the likelihood of the assistant's tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlhf.config import SFTConfig
from rlhf.console import working
from rlhf.data.encoding import Passage
from rlhf.data.read import read_demonstrations
from rlhf.data.records import Demonstration
from rlhf.data.shelf import Shelved
from rlhf.data.splits import split_key
from rlhf.data.tally import Tally
from rlhf.engine.policy import Policy
from rlhf.evaluation.results import SFTResult
from rlhf.trainers.base import Trainer
from rlhf.trainers.supervised import fit, passages_of


@dataclass(frozen=True, slots=True)
class Example:
    passages: list[Passage]


class SFTTrainer(Trainer[SFTConfig, Example, SFTResult]):
    """Fine-tunes a language model on questions and answers, conversations or plain text."""

    name, config_type, result_type = "sft", SFTConfig, SFTResult
    read = staticmethod(read_demonstrations)

    @staticmethod
    def key(row: Demonstration) -> int:
        return split_key(row.prompt or row.reply)

    def encode(self, rows: Sequence[Demonstration], tally: Tally) -> Iterator[Example]:
        for row in rows:
            passages, shortened = self.encoder.demonstration(row)
            if not passages:
                tally.drop("the prompt alone fills max_length")
                continue
            tally.shortened += shortened
            # A long document is several examples, so that a step's size does not depend on it.
            yield from [Example(passages)] if row.prompt else [Example([passage]) for passage in passages]

    @staticmethod
    def shelved(example: Example) -> Shelved:
        return example.passages, None

    @staticmethod
    def unshelved(passages: list[Passage], rest: None) -> Example:
        return Example(passages)

    def run(self) -> dict[str, Any]:
        policy = Policy(self.model, self.encoder, self.machine, self.config, train=True)
        held_out = (self.splits.test or self.splits.validation)[: self.config.eval_size]
        before = _held_out(policy, held_out)
        fit(
            policy,
            self.splits.train,
            loss=lambda examples: -policy.log_probs(passages_of(examples))[:, 0].sum(),
            divisor=_tokens_read,
            config=self.config,
            stage=self.stage,
        )
        with policy.whole(saving=True):
            self.stage.save_model(lambda folder: policy.save(folder, chat=self.chat))
        return {"rows": len(held_out), **_held_out(policy, held_out), **{f"{k}_before": v for k, v in before.items()}}


def _tokens_read(examples: Sequence[Example]) -> int:
    return sum(len(passage.read) for passage in passages_of(examples))


def _held_out(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    if not examples:
        return {}
    with working("sft: scoring held-out rows"):
        scored = policy.log_probs_of(passages_of(policy.machine.share(examples)))
    mine = sum(rows[:, 0].sum().item() for rows in scored)
    loss = -policy.machine.total(torch.tensor([float(mine)])).item() / _tokens_read(examples)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}
