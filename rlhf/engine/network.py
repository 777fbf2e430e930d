"""One forward pass for every stage: packed where the architecture allows, and padded behind the same methods."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.console import say
from rlhf.data.encoding import Passage
from rlhf.engine import attention
from rlhf.engine.layout import cut, pack
from rlhf.engine.machine import Machine
from rlhf.models.loading import Loaded

# Each has a test against the padded pass. A probe alone would miss a window or a chunk longer than itself.
PACKED = ("gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "opt", "phi3", "qwen2", "qwen3", "smollm3")
UNPACKED_FEATURES = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
CPU_TOKENS, GPU_TOKENS = 1024, 16384


class Network:
    """A loaded model, run on passages. Results are flat: a row for each position read, in the passages' order."""

    def __init__(self, loaded: Loaded, machine: Machine, micro_batch_tokens: int | None = None) -> None:
        self.loaded, self.core, self.machine = loaded, loaded.core, machine
        self.budget = micro_batch_tokens or _token_budget(self.core.config.get_text_config(), machine)
        self.packed = False
        if self.packable():
            self._try_packing()
        else:
            _tell_once(f"{self.core.name_or_path} ({self.core.config.model_type}) takes the padded path.")

    def packable(self) -> bool:
        config = self.core.config
        # These rotary schemes change with the longest sequence in the batch.
        varying = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
        unsupported = varying or any(getattr(config, feature, None) for feature in UNPACKED_FEATURES)
        return config.model_type in PACKED and not unsupported

    def parameters(self) -> list[nn.Parameter]:
        """The weights that train."""
        return [parameter for parameter in self.core.parameters() if parameter.requires_grad]

    def micro_batches(self, items: Sequence[Sequence[Passage]]) -> list[list[int]]:
        """Indices of items to run together. An item's passages always share a pass."""
        return cut([[passage.inputs for passage in item] for item in items], self.budget, self.packed)

    @torch.no_grad()
    def each(self, function: Callable[[list[Passage]], Tensor], passages: Sequence[Passage]) -> list[Tensor]:
        """A flat function's rows for each of any number of passages."""
        results: dict[int, Tensor] = {}
        for batch in self.micro_batches([[passage] for passage in passages]):
            rows = function([passages[at] for at in batch]).split([len(passages[at].read) for at in batch])
            results.update(zip(batch, rows, strict=True))
        return [results[at] for at in range(len(passages))]

    def hidden(self, passages: Sequence[Passage]) -> Tensor:
        """The last hidden states, [N, E]."""
        if not self.packed:
            inputs, read = self.padded(passages)
            with self.machine.autocast():
                return self.core.base_model(**inputs, use_cache=False).last_hidden_state[read]
        layout = pack([passage.inputs for passage in passages])
        places = np.concatenate([path[passage.read] for path, passage in zip(layout.paths, passages, strict=True)])
        attend = attention.TreeAttention(layout, self.machine.device)
        with self.machine.autocast():
            row = self.run_row(self.tensor(layout.ids), self.tensor(layout.positions), attend)
        return row.index_select(0, self.tensor(places))

    def run_row(self, ids: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        output = self.core.base_model(input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
        return output.last_hidden_state.squeeze(0)

    def padded(self, passages: Sequence[Passage], pad_id: int = 0) -> tuple[dict[str, Tensor], tuple[Tensor, Tensor]]:
        """Inputs padded on the right, where padding moves no position; and the index of the positions read."""
        columns = {
            "input_ids": ([passage.inputs for passage in passages], pad_id),
            "attention_mask": ([np.ones_like(passage.inputs) for passage in passages], 0),
        }
        if getattr(self.core.config, "type_vocab_size", 0) > 1:
            segments = [np.zeros_like(p.ids) if p.segments is None else p.segments for p in passages]
            columns["token_type_ids"] = (segments, 0)
        inputs = {
            name: nn.utils.rnn.pad_sequence([self.tensor(row) for row in rows], batch_first=True, padding_value=fill)
            for name, (rows, fill) in columns.items()
        }
        rows = np.repeat(np.arange(len(passages)), [len(passage.read) for passage in passages])
        return inputs, (self.tensor(rows), self.tensor(np.concatenate([passage.read for passage in passages])))

    def tensor(self, numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.long, device=self.machine.device)

    @torch.no_grad()
    def _try_packing(self) -> None:
        """Switch to the packed pass if it gives what the padded one does."""
        own = self.core.config._attn_implementation
        ids = np.arange(24, dtype=np.int32) * 37 % min(self.core.config.vocab_size, 1000)
        probe = [Passage(row, np.arange(2, len(row))) for row in (ids[:12], np.r_[ids[:5], ids[12:17]], ids[17:])]
        plain = self.hidden(probe).float()
        self.core.set_attn_implementation(attention.NAME)
        self.packed = True
        error = (self.hidden(probe) - plain).norm() / plain.norm()
        if not error < (1e-3 if self.machine.dtype == torch.float32 else 0.1):
            self.core.set_attn_implementation(own)
            self.packed = False
            _tell_once(f"{self.core.name_or_path} takes the padded path: the packed one differs by {error:.1%}.")


@cache
def _tell_once(message: str) -> None:
    say(message, "dim")


def _token_budget(config: Any, machine: Machine) -> int:
    """On a GPU, about as many tokens as keep a training pass's activations within a quarter of the card."""
    if machine.device.type != "cuda":
        return CPU_TOKENS
    bytes_a_token = 32 * config.num_hidden_layers * config.hidden_size * machine.dtype.itemsize
    return min(torch.cuda.get_device_properties(machine.device).total_memory // 4 // bytes_a_token, GPU_TOKENS)
