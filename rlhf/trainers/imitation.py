"""Demonstrations and plain text under the language-modelling loss, for SFT and for PPO's pretraining mix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.data.encoding import TokenSequence
from rlhf.data.io.arrow import CachedRow
from rlhf.data.read import read_demonstrations
from rlhf.data.records import Demonstration
from rlhf.data.splits import Keys, prefix_keys
from rlhf.data.tally import Tally
from rlhf.engine.policy import Policy
from rlhf.evaluation.metrics import perplexity
from rlhf.trainers.preparation import Encodes
from rlhf.trainers.supervised import sequences_of


@dataclass(frozen=True, slots=True)
class Example:
    sequences: list[TokenSequence]


class ReadsDemonstrations(Encodes[Example]):
    read = staticmethod(read_demonstrations)

    @staticmethod
    def keys(row: Demonstration) -> Keys:
        return prefix_keys(row.prompt or row.reply)

    def encode(self, rows: Sequence[Demonstration], tally: Tally) -> Iterator[Example]:
        for row in rows:
            sequences, shortened = self.encoder.demonstration(row)
            if not sequences:
                tally.drop("the prompt alone fills max_length")
                continue
            tally.shortened += shortened
            tally.noted.update(self.encoder.remarks(row.prompt, [row.whole_reply]))
            # A long document is several examples, so that a step's size does not depend on it.
            yield from [Example(sequences)] if row.prompt else [Example([sequence]) for sequence in sequences]

    @staticmethod
    def shelved(example: Example) -> CachedRow:
        return example.sequences, None

    @staticmethod
    def unshelved(sequences: list[TokenSequence], rest: None) -> Example:
        return Example(sequences)


def summed_loss(policy: Policy, examples: Sequence[Example]) -> Tensor:
    return -policy.log_probs(sequences_of(examples))[:, 0].sum()


def tokens_read(examples: Sequence[Example]) -> int:
    return sum(len(sequence.output_positions) for sequence in sequences_of(examples))


def held_out_loss(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    if not examples:
        return {}
    mine = sum(policy.sequence_log_probs_of(sequences_of(policy.dist.local_slice(examples))))
    loss = -policy.dist.all_reduce(torch.tensor([float(mine)])).item() / tokens_read(examples)
    return {"loss": loss, "perplexity": perplexity(loss)}
