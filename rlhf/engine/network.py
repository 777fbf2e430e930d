"""One forward pass for every stage: packed where the architecture allows, and padded behind the same methods."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from rlhf.config import SharedConfig
from rlhf.console import say_once
from rlhf.data.encoding import TokenSequence
from rlhf.engine import attention, memory
from rlhf.engine.budget import Budget
from rlhf.engine.cpu.workers import backward, cpu_workers
from rlhf.engine.cuda.varlen import VarlenAttention
from rlhf.engine.devices import described
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.loss_scale import LossScale
from rlhf.engine.packable import rope_boundary
from rlhf.engine.packing import PackedRow, even_micro_batches, pack
from rlhf.engine.sharding import Shards
from rlhf.errors import UserError
from rlhf.models.classes import widest_layer
from rlhf.models.loading import Loaded, Placement

IDLE = TokenSequence(np.zeros(2, np.int32), np.zeros(1, np.int32))

Examples = Sequence[Sequence[TokenSequence]]  # an item's passages always share a pass
MicroBatchResults = list[tuple[list[int], Tensor]]  # each micro-batch's items, and its result


class Network:
    """A loaded model, run on passages. Results are flat: a row for each position read, in the passages' order."""

    def __init__(
        self, load: Callable[[Placement], Loaded], dist: DistributedContext, config: SharedConfig, train: bool
    ) -> None:
        self.dist, self.config, self.trains = dist, config, train
        self.packed = self.shares_prefixes = self.varlen = False
        self.rope_boundary: int | None = None
        if train and dist.fsdp and config.lora:
            say_once("Under LoRA nothing is sharded: each rank holds the frozen base and the adapters.")
        self._load(load)
        if dist.dtype == torch.float16 and not self.probe(self.hidden).isfinite().all():
            if config.precision == "fp16":
                raise UserError(f"{self.core.name_or_path} overflows in fp16; set precision to fp32 or auto.")
            self._reload_in_fp32(load, "overflows in fp16")  # as Gemma 3 does, with activations beyond 65,504
        elif config.precision == "auto" and dist.dtype != torch.float32 and not self.bears_rounding():
            self._reload_in_fp32(load, "is too sensitive to rounding for half precision")  # as the small Pythias are
        self.loss_scale = LossScale() if train and self.dist.dtype == torch.float16 else None
        self.shape = widest_layer(self.core.config)
        self.named_parameters = {name: each for name, each in self.core.named_parameters() if each.requires_grad}
        self._parameters = list(self.named_parameters.values())
        self.budget = Budget(self.shape, self.dist, config, self._parameters)
        self.stock_attention = self.core.config._attn_implementation
        self._enable_fast_paths()
        self.rope_boundary = rope_boundary(self.shape)
        # These change the model during a pass, so two passes cannot run at once.
        self._serial = bool(self.rope_boundary) or any(isinstance(each, ParamWrapper) for each in self.core.modules())

    def _load(self, load: Callable[[Placement], Loaded]) -> None:
        dist, shard = self.dist, self.trains and self.dist.fsdp and not self.config.lora
        say_once(described(dist.device, dist.dtype))
        device = torch.device("cpu") if shard else dist.device  # sharding moves it a layer at a time
        with memory.explaining_memory():
            self.loaded = load(Placement(device, dist.dtype, bool(self.config.quantize)))
        self.shards = Shards(self.core, dist) if shard else None

    def bears_rounding(self) -> bool:
        return True

    def _reload_in_fp32(self, load: Callable[[Placement], Loaded], cause: str) -> None:
        say_once(f"{self.core.name_or_path} {cause}, so it runs in fp32.")
        del self.loaded, self.shards
        gc.collect()
        self.dist = self.dist.in_fp32()
        self._load(load)

    @property
    def core(self) -> Any:
        return self.loaded.core

    @property
    def workers(self) -> int:
        """Passes that run at once. Each holds gradients of its own, which is too much if all weights train."""
        light = (self.config.lora or not torch.is_grad_enabled()) and not self._serial
        return cpu_workers(self.dist.device) if light and not (self.shards or self.budget.shrunk) else 1

    def outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """What this kind of model gives, through all of its weights."""
        raise NotImplementedError

    def attend_over(self, layout: PackedRow) -> attention.Attend:
        return (VarlenAttention if self.varlen else attention.TreeAttention)(layout, self.dist.device)

    @property
    def chunks_logits(self) -> bool:
        """Whether no pass holds the logits of all its tokens."""
        return True

    def parameters(self) -> list[nn.Parameter]:
        """The weights that train."""
        return self._parameters

    def micro_batches(self, *kinds: Examples) -> list[list[int]]:
        """Indices of items to run together, counted through all the kinds. Two kinds never share a micro-batch."""
        batches, start = [], 0
        for items in filter(None, kinds):
            inputs = [[sequence.inputs for sequence in item] for item in items]
            own = even_micro_batches(inputs, self.budget.tokens(self.chunks_logits), self.shares_prefixes, self.workers)
            batches += [[start + at for at in batch] for batch in own]
            start += len(items)
        return batches

    def run_micro_batches(self, work: Callable[[list[int]], Tensor], *kinds: Examples) -> MicroBatchResults:
        """Each micro-batch with its `work`. Where that has a gradient, its first figure is a loss to learn from.

        On a model that trains, every rank must call this alike, with any number of items. All of a step's work
        goes in one call, since a retry begins by clearing the gradients.
        """

        def passes(scale: float) -> MicroBatchResults:
            if self.shards:
                return self._run_sharded(self.shards, work, kinds, scale)
            alone = partial(self._run_locally, work, kinds, scale)
            return self.dist.on_every_process(alone) if self.trains else alone()

        if self.loss_scale and torch.is_grad_enabled():
            return self.loss_scale.backward(passes, self._parameters, self.dist)
        return passes(1.0)

    def _run_locally(
        self, work: Callable[[list[int]], Tensor], kinds: Sequence[Examples], scale: float
    ) -> MicroBatchResults:
        batches, items = self.micro_batches(*kinds), [item for items in kinds for item in items]
        try:
            return list(zip(batches, backward(self.workers, work, batches, self._parameters, scale), strict=True))
        except RuntimeError as error:
            if not self.budget.may_shrink(error) or (len(batches) == len(items) and self.workers == 1):
                raise
        # Outside the handler, whose traceback holds the failed pass's tensors.
        for parameter in self._parameters if torch.is_grad_enabled() else []:
            parameter.grad = None
        largest = max(sum(len(sequence.ids) for at in batch for sequence in items[at]) for batch in batches)
        self.budget.shrink(min(largest, self.budget.tokens(self.chunks_logits)))
        return self._run_locally(work, kinds, scale)

    def _run_sharded(
        self, shards: Shards, work: Callable[[list[int]], Tensor], kinds: Sequence[Examples], scale: float
    ) -> MicroBatchResults:
        """Each pass gathers weights from all ranks, so one with fewer makes idle passes that count for nothing."""
        batches = self.micro_batches(*kinds)
        idle: list[list[int]] = [[]] * (self.dist.all_reduce_max(len(batches)) - len(batches))

        def run(batch: list[int]) -> Tensor:
            return shards.run(lambda: work(batch) if batch else self.outputs([IDLE]).sum()[None] * 0)

        return list(zip(batches, backward(1, run, batches + idle, self._parameters, scale), strict=False))

    @torch.no_grad()
    def map_sequences(
        self,
        function: Callable[[list[TokenSequence]], Tensor],
        sequences: Sequence[TokenSequence],
        *,
        alone: bool = False,
    ) -> list[Tensor]:
        """A flat function's rows for each of any number of passages. Within `whole`, a rank may do so `alone`."""
        results: dict[int, Tensor] = {}
        over = (lambda work, items: self._run_locally(work, [items], 1.0)) if alone else self.run_micro_batches
        for batch, flat in over(lambda batch: function([sequences[at] for at in batch]), [[p] for p in sequences]):
            results.update(zip(batch, flat.split([len(sequences[at].output_positions) for at in batch]), strict=True))
        return [results[at] for at in range(len(sequences))]

    @contextmanager
    def unsharded(self, *, saving: bool = False) -> Iterator[None]:
        """Within this, a sharded model is gathered, and each rank may use it as it likes; or the first may save it."""
        loaded, shards = self.loaded, self.shards
        with shards.unsharded(saving) if shards else nullcontext() as twin:
            try:
                if shards:
                    self.loaded, self.shards = replace(loaded, model=twin, core=twin), None
                yield
            finally:
                self.loaded, self.shards = loaded, shards

    def hidden(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The last hidden states, [N, E]."""
        return self.forward(
            partial(self.core.base_model, use_cache=False), lambda out: out.last_hidden_state, sequences
        )

    def forward(self, model: Callable, wanted: Callable[[Any], Tensor], sequences: Sequence[TokenSequence]) -> Tensor:
        """What is `wanted` of the model's output, at the positions read."""
        long = [len(sequence.inputs) > (self.rope_boundary or math.inf) for sequence in sequences]
        if not self.rope_boundary or (len(set(long)) == 1 and not self.shards):  # all ranks must make the same passes
            return self._one_pass(model, wanted, sequences)
        groups = [[p for p, own in zip(sequences, long, strict=True) if own == side] for side in (False, True)]
        rows = torch.cat([self._one_pass(model, wanted, group or [IDLE])[: None if group else 0] for group in groups])
        order = np.argsort(np.repeat(long, [len(sequence.output_positions) for sequence in sequences]), kind="stable")
        return rows[self.tensor(np.argsort(order))]

    def _one_pass(self, model: Callable, wanted: Callable[[Any], Tensor], sequences: Sequence[TokenSequence]) -> Tensor:
        if not self.packed:
            inputs, read = self.padded(sequences)
            with self.dist.autocast():
                return wanted(model(**inputs))[read]
        layout = pack([sequence.inputs for sequence in sequences], self.shares_prefixes)
        places = np.concatenate(
            [path[sequence.output_positions] for path, sequence in zip(layout.paths, sequences, strict=True)]
        )
        ids, positions = self.tensor(layout.ids)[None], self.tensor(layout.positions)[None]
        with self.dist.autocast():
            row = wanted(model(input_ids=ids, position_ids=positions, attend=self.attend_over(layout))).squeeze(0)
        return row.index_select(0, self.tensor(places))

    def run_row(self, ids: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        output = self.core.base_model(input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
        return output.last_hidden_state.squeeze(0)

    def padded(
        self, sequences: Sequence[TokenSequence], pad_id: int = 0
    ) -> tuple[dict[str, Tensor], tuple[Tensor, Tensor]]:
        """Inputs padded on the right, where padding moves no position; and the index of the positions read."""
        columns = {
            "input_ids": ([sequence.inputs for sequence in sequences], pad_id),
            "attention_mask": ([np.ones_like(sequence.inputs) for sequence in sequences], 0),
        }
        if getattr(self.core.config, "type_vocab_size", 0) > 1:
            segments = [np.zeros_like(p.ids) if p.segments is None else p.segments for p in sequences]
            columns["token_type_ids"] = (segments, 0)
        inputs = {
            name: nn.utils.rnn.pad_sequence([self.tensor(row) for row in rows], batch_first=True, padding_value=fill)
            for name, (rows, fill) in columns.items()
        }
        rows = np.repeat(np.arange(len(sequences)), [len(sequence.output_positions) for sequence in sequences])
        return inputs, (
            self.tensor(rows),
            self.tensor(np.concatenate([sequence.output_positions for sequence in sequences])),
        )

    def tensor(self, numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.long, device=self.dist.device)

    @torch.no_grad()
    def without_gradients(self, work: Callable[[], Tensor]) -> Tensor:
        return self.shards.run(work) if self.shards else work()

    def probe_ids(self) -> list[np.ndarray]:
        """A few short sequences, two of which begin alike."""
        ids = np.arange(24, dtype=np.int32) * 37 % min(self.core.config.get_text_config().vocab_size, 1000)
        return [ids[:12], np.r_[ids[:5], ids[12:17]], ids[17:]]

    def probe(self, function: Callable[[Sequence[TokenSequence]], Tensor]) -> Tensor:
        return self.without_gradients(
            lambda: function([TokenSequence(row, np.arange(2, len(row))) for row in self.probe_ids()])
        )

    def evidence(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """What a fast path must give as plain transformers does."""
        return self.hidden(sequences)

    def fast_paths(self) -> dict[str, bool]:
        return {"packing": self.packed, "shared prefixes": self.shares_prefixes}

    def _enable_fast_paths(self) -> None:
        raise NotImplementedError

    @contextmanager
    def stock_attention_restored(self) -> Iterator[None]:
        """Within this, transformers can run a packed model as it would any other."""
        if self.packed:
            self.core.set_attn_implementation(self.stock_attention)
        try:
            yield
        finally:
            if self.packed:
                self.core.set_attn_implementation(attention.NAME)
