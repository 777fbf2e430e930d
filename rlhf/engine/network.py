"""One forward pass for every stage: packed where the architecture allows, and padded behind the same methods."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.config import SharedConfig
from rlhf.data.encoding import Passage
from rlhf.engine import attention, memory
from rlhf.engine.lanes import in_lanes, lanes_on
from rlhf.engine.layout import Layout, cut_evenly, pack
from rlhf.engine.logprobs import GPU_CHUNK
from rlhf.engine.machine import Machine
from rlhf.engine.shortcuts import agrees, tell_once
from rlhf.engine.varlen import VarlenAttention, varlen_works
from rlhf.models.loading import Loaded

# Each has a test against the padded pass. A probe alone would miss a window or a chunk longer than itself.
PACKED = ("gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "opt", "phi3", "qwen2", "qwen3", "smollm3")
UNPACKED_FEATURES = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
# On a CPU, a training pass takes about 1 MB a token for a 135M model, and larger ones are only a little faster.
CPU_TOKENS, CPU_READ_TOKENS, GPU_TOKENS = 384, 1024, 16384
CPU_CACHE_BYTES = 1 << 30
CACHE_TO_BUDGET = 32  # a cached token takes far less memory than a trained one
LOGIT_BYTES = 10  # in bf16, and twice in fp32
FREE_SHARE = 0.7  # of a GPU's free memory; the rest allows for the estimate's error and for fragments


class Network:
    """A loaded model, run on passages. Results are flat: a row for each position read, in the passages' order."""

    def __init__(self, loaded: Loaded, machine: Machine, config: SharedConfig) -> None:
        self.loaded, self.core, self.machine, self.config = loaded, loaded.core, machine, config
        self.shape = self.core.config.get_text_config()
        self.packed = self.varlen = False
        if self.packable():
            half_on_cuda = machine.device.type == "cuda" and machine.dtype != torch.float32
            self.varlen = half_on_cuda and varlen_works(machine.device, machine.dtype, memory.head_size(self.shape))
            self._try_packing()
        else:
            tell_once(f"{self.core.name_or_path} ({self.core.config.model_type}) takes the padded path.")

    @property
    def budget(self) -> int:
        """Tokens in the next pass. On a GPU, as many as fit in the memory that is free now."""
        training = torch.is_grad_enabled()
        if self.config.micro_batch_tokens or self.machine.device.type != "cuda":
            return self.config.micro_batch_tokens or (CPU_READ_TOKENS if self.packed and not training else CPU_TOKENS)
        gradients = sum(p.nbytes for p in self.parameters() if p.grad is None) if training else 0
        each = memory.pass_bytes(
            self.shape, self.machine.dtype, keeps_layers=training and not self.config.activation_checkpointing
        )
        logits = LOGIT_BYTES * self.shape.vocab_size  # for a chunk if packed, and otherwise for every token
        room = FREE_SHARE * (memory.free_bytes(self.machine.device) - gradients)
        fitting = max(room / (each + logits), (room - GPU_CHUNK * logits) / each if self.packed else 0)
        return int(min(max(fitting, 1), GPU_TOKENS))

    @property
    def lanes(self) -> int:
        """Passes that run at once. Each holds gradients of its own, which is too much if all weights train."""
        return lanes_on(self.machine.device) if self.config.lora or not torch.is_grad_enabled() else 1

    @property
    def cache_budget(self) -> int:
        """Tokens in the sampler's cache."""
        room = memory.free_bytes(self.machine.device) / 2 if self.machine.device.type == "cuda" else CPU_CACHE_BYTES
        fitting = int(room / memory.cache_bytes(self.shape, self.machine.dtype))
        return min(fitting, CACHE_TO_BUDGET * (self.config.micro_batch_tokens or fitting))

    def attend_over(self, layout: Layout) -> attention.Attend:
        return (VarlenAttention if self.varlen else attention.TreeAttention)(layout, self.machine.device)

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
        return cut_evenly([[each.inputs for each in item] for item in items], self.budget, self.packed, self.lanes)

    @torch.no_grad()
    def each(self, function: Callable[[list[Passage]], Tensor], passages: Sequence[Passage]) -> list[Tensor]:
        """A flat function's rows for each of any number of passages."""
        results: dict[int, Tensor] = {}
        batches = self.micro_batches([[passage] for passage in passages])
        flats = in_lanes(self.lanes, function, [[passages[at] for at in batch] for batch in batches])
        for batch, flat in zip(batches, flats, strict=True):
            results.update(zip(batch, flat.split([len(passages[at].read) for at in batch]), strict=True))
        return [results[at] for at in range(len(passages))]

    def hidden(self, passages: Sequence[Passage]) -> Tensor:
        """The last hidden states, [N, E]."""
        if not self.packed:
            inputs, read = self.padded(passages)
            with self.machine.autocast():
                return self.core.base_model(**inputs, use_cache=False).last_hidden_state[read]
        layout = pack([passage.inputs for passage in passages])
        places = np.concatenate([path[passage.read] for path, passage in zip(layout.paths, passages, strict=True)])
        with self.machine.autocast():
            row = self.run_row(self.tensor(layout.ids), self.tensor(layout.positions), self.attend_over(layout))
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
        plain, otherwise = self.hidden(probe), f"{self.core.name_or_path} takes the padded path"
        self.core.set_attn_implementation(attention.NAME)
        self.packed = True
        if not agrees(lambda: [self.hidden(probe)], [plain], self.machine.dtype, otherwise):
            self.core.set_attn_implementation(own)
            self.packed = False
