"""A reward model, critic or classifier as the trainers see it: its outputs at each output position."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rlhf.config import SharedConfig
from rlhf.data.encoding import TokenSequence
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.fast_paths import FastPathCheck
from rlhf.engine.network import Network
from rlhf.models.loading import load_classifier, output_layers


class Classifier(Network):
    """A decoder's head is applied at the output positions, never at one guessed from padding ids.

    An encoder gives one output for a whole sequence.
    """

    def __init__(self, name: str, dist: DistributedContext, config: SharedConfig, *, train: bool) -> None:
        super().__init__(lambda where: load_classifier(name, where, config if train else None), dist, config, train)
        for head in output_layers(self.core):
            head.forward = _in_fp32(head.forward)

    @property
    def is_decoder(self) -> bool:
        return hasattr(self.core, "score")

    def _enable_fast_paths(self) -> None:
        if self.is_decoder:
            check = FastPathCheck(self)
            check.try_packing()
            check.announce("scorer")

    def outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """[N, outputs], in fp32."""
        if self.is_decoder:
            return self.core.score(self.hidden(sequences))
        inputs, _ = self.padded(sequences, self.core.config.pad_token_id or 0)
        with self.dist.autocast():
            return self.core(**inputs).logits.float()

    @property
    def head(self) -> nn.Linear:
        """A decoder's score layer, inside peft's wrapper if it has one."""
        score = self.core.score
        return score.modules_to_save["default"] if hasattr(score, "modules_to_save") else score


def _in_fp32(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """In bf16, close scores would round to ties."""

    def precise(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float())

    return precise
