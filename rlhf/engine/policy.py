"""A language model as the trainers see it: log-probabilities of given tokens."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.config import SharedConfig
from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.source import listed
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.fast_paths import FastPathCheck
from rlhf.engine.logprobs import LMHead, LogitTransform, log_probs_and_entropy
from rlhf.engine.network import Network
from rlhf.models.folders import read_json
from rlhf.models.loading import load_policy

LOG_PROB, ENTROPY, HIDDEN = 0, 1, slice(2, None)  # the columns of `log_probs`
MAX_ROUNDING_KL = 0.02  # nats of KL at a typical token
FLOOR = -100.0  # some models give unused tokens a logit of minus infinity


class Policy(Network):
    def __init__(
        self, name: str, encoder: Encoder, dist: DistributedContext, config: SharedConfig, *, train: bool
    ) -> None:
        end_id, *other_ends = encoder.end_ids if config.chat else [encoder.tokenizer.eos_token_id]
        self.logit_transform: LogitTransform | None = None  # if set, its logits are computed in chunks
        super().__init__(lambda where: load_policy(name, where, config if train else None, end_id), dist, config, train)
        self.encoder, self.cuda_graphs = encoder, config.cuda_graphs and dist.device.type == "cuda"
        declared = read_json(name, "generation_config.json").get("eos_token_id")
        declared = listed(declared or self.core.generation_config.eos_token_id)
        stops = [end_id, encoder.tokenizer.eos_token_id, *declared, *other_ends]
        self.stop_ids: list[int] = list(dict.fromkeys(stops))
        # A checkpoint's own top-k or repetition penalty would sample from another distribution than the one trained.
        self.core.generation_config = GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=end_id)

    def lm_head(self, temperature: float) -> LMHead:
        return LMHead(self.core.get_output_embeddings(), self.dist.dtype, temperature, self.logit_transform)

    def log_probs(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, states: bool = False
    ) -> Tensor:
        """[N, 2]: each target token's log-probability, and the entropy there. `states` appends E hidden columns."""
        targets = self.tensor(np.concatenate([sequence.targets for sequence in sequences]))
        if self.chunks_logits:
            hidden = self.hidden(sequences)
            columns = self.lm_head(temperature).log_probs(hidden, targets)
        else:
            columns = log_probs_and_entropy(self.logits(sequences, temperature), targets)
            hidden = self.hidden(sequences) if states else columns
        return torch.cat([columns, hidden.float()], 1) if states else columns

    def outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        return self.log_probs(sequences)

    def logits(self, sequences: Sequence[TokenSequence], temperature: float) -> Tensor:
        """[N, V], all at once."""
        if self.chunks_logits:
            return self.lm_head(temperature).logits(self.hidden(sequences))
        return self.forward(self.core, lambda output: output.logits, sequences).float() / temperature

    def log_probs_of(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, states: bool = False
    ) -> list[Tensor]:
        """`log_probs` for each of any number of sequences, without gradients."""
        return self.map_sequences(lambda batch: self.log_probs(batch, temperature, states=states), sequences)

    def sequence_log_probs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """[B]: the log-probability of each sequence's completion."""
        parts = self.log_probs(sequences)[:, LOG_PROB].split([len(sequence.output_positions) for sequence in sequences])
        return torch.stack([part.sum() for part in parts])

    def sequence_log_probs_of(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[float]:
        """The same for any number of sequences, without gradients."""
        sums = [rows[:, LOG_PROB].sum() for rows in self.log_probs_of(sequences, temperature)]
        return torch.stack(sums).tolist() if sums else []

    @property
    def chunks_logits(self) -> bool:
        return self.logit_transform is not None

    def tolerates_half_precision(self) -> bool:
        """Whether its next-token distribution stays put when its embeddings move by one rounding error."""

        def nudge(_: Any, inputs: Any, output: Tensor) -> Tensor:
            signs = torch.arange(output.shape[-1], device=output.device) % 2 * 2 - 1
            return (output.float() * (1 + signs * torch.finfo(self.dist.dtype).eps)).to(output.dtype)

        self._measure_logit_transform()
        before = self.probe(partial(self.logits, temperature=1.0)).log_softmax(1).clamp(min=FLOOR)
        with self.core.get_input_embeddings().register_forward_hook(nudge):
            after = self.probe(partial(self.logits, temperature=1.0)).log_softmax(1).clamp(min=FLOOR)
        self.logit_transform = None  # until its own check
        kl = (before.exp() * (before - after)).sum(1).sort().values
        return bool(kl[len(kl) // 2] <= MAX_ROUNDING_KL)

    def probe_outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Every token's log-probability, centred, because beside their mean a wrong scale would look small."""
        log_probs = self.logits(sequences, 1.0).log_softmax(1).clamp(min=FLOOR)
        return log_probs - log_probs.mean(1, keepdim=True)

    def fast_paths(self) -> dict[str, bool]:
        return {"chunked logits": self.chunks_logits} | super().fast_paths()

    def _measure_logit_transform(self) -> None:
        def measure() -> Tensor:
            with self.dist.autocast():
                self.logit_transform = LogitTransform.measured(self.core, self.tensor(self.probe_ids()[2])[None])
            return torch.zeros(())

        if self.core.base_model is not self.core:
            self.without_gradients(measure)

    def _enable_fast_paths(self) -> None:
        check = FastPathCheck(self)
        self._measure_logit_transform()
        self.logit_transform = self.logit_transform if check.matches("chunked logits") else None
        check.try_packing()
        check.announce("policy")

    def save(self, tokenizer: Any, folder: Path, **metadata: Any) -> None:
        super().save(tokenizer, folder, **metadata)
        self.core.generation_config.save_pretrained(folder)
