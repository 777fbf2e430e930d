"""A language model as the trainers see it: log-probabilities of given tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.config import SharedConfig
from rlhf.data.encoding import Encoder, Passage
from rlhf.data.source import listed
from rlhf.engine.logprobs import Vocabulary, picked
from rlhf.engine.machine import Machine
from rlhf.engine.network import Network
from rlhf.models.folders import read_json
from rlhf.models.loading import load_policy
from rlhf.models.saving import save_model


class Policy(Network):
    def __init__(self, name: str, encoder: Encoder, machine: Machine, config: SharedConfig, *, train: bool) -> None:
        end_id = encoder.end_id if config.chat else encoder.tokenizer.eos_token_id
        super().__init__(
            lambda where: load_policy(name, where, config if train else None, end_id), machine, config, train
        )
        self.encoder, self.replays = encoder, config.cuda_graphs and machine.device.type == "cuda"
        declared = read_json(name, "generation_config.json").get("eos_token_id")
        stops = [end_id, encoder.tokenizer.eos_token_id, *listed(declared or self.core.generation_config.eos_token_id)]
        self.stop_ids: list[int] = list(dict.fromkeys(stops))
        # A checkpoint's own top-k or repetition penalty would sample from another distribution than the one trained.
        self.core.generation_config = GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=end_id)

    def vocabulary(self, temperature: float) -> Vocabulary:
        return Vocabulary(self.core.get_output_embeddings().weight, self.machine.dtype, temperature)

    def log_probs(self, passages: Sequence[Passage], temperature: float = 1.0, *, states: bool = False) -> Tensor:
        """[N, 2]: the log-probability of each token read, and the entropy there. `states` appends E hidden columns."""
        targets = self.tensor(np.concatenate([passage.targets for passage in passages]))
        if self.packed:
            hidden = self.hidden(passages)
            columns = self.vocabulary(temperature).log_probs(hidden, targets)
        else:
            logits, hidden = self._padded_logits(passages, temperature, states)
            columns = picked(logits, targets)
        return torch.cat([columns, hidden.float()], 1) if states else columns

    def outputs(self, passages: Sequence[Passage]) -> Tensor:
        return self.log_probs(passages)

    def logits(self, passages: Sequence[Passage], temperature: float) -> Tensor:
        """[N, V], all at once."""
        if self.packed:
            return self.vocabulary(temperature).logits(self.hidden(passages))
        return self._padded_logits(passages, temperature, states=False)[0]

    def _padded_logits(self, passages: Sequence[Passage], temperature: float, states: bool) -> tuple[Tensor, Any]:
        """The model's own logits, which it may scale or cap; and its last hidden states, if asked for."""
        inputs, read = self.padded(passages)
        with self.machine.autocast():
            output = self.core(**inputs, use_cache=False, output_hidden_states=states)
        return output.logits[read].float() / temperature, output.hidden_states[-1][read] if states else None

    def log_probs_of(self, passages: Sequence[Passage], temperature: float = 1.0, states: bool = False) -> list[Tensor]:
        """`log_probs` for each of any number of passages, without gradients."""
        return self.each(lambda batch: self.log_probs(batch, temperature, states=states), passages)

    def likelihoods(self, passages: Sequence[Passage]) -> Tensor:
        """[B]: the log-probability of each passage's reply."""
        parts = self.log_probs(passages)[:, 0].split([len(passage.read) for passage in passages])
        return torch.stack([part.sum() for part in parts])

    def likelihoods_of(self, passages: Sequence[Passage], temperature: float = 1.0) -> list[float]:
        """The same for any number of passages, without gradients."""
        sums = [rows[:, 0].sum() for rows in self.log_probs_of(passages, temperature)]
        return torch.stack(sums).tolist() if sums else []

    def packable(self) -> bool:
        """The packed pass reads the output layer's weight directly, so it must have no bias and no LoRA of its own."""
        head = self.core.get_output_embeddings()
        return super().packable() and not any("bias" in key or "lora_" in key for key, _ in head.named_parameters())

    def save(self, folder: Path, **notes: Any) -> None:
        save_model(self.loaded, self.encoder.tokenizer, folder, **notes)
        self.core.generation_config.save_pretrained(folder)
