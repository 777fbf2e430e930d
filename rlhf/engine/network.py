"""The forward pass of every stage: packed where the architecture allows, and otherwise padded."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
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
from rlhf.engine.cpu.workers import cpu_workers
from rlhf.engine.cuda.varlen import VarlenAttention
from rlhf.engine.devices import describe_device
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.loss_scale import LossScale
from rlhf.engine.optimizer import backward
from rlhf.engine.packable import rope_boundary
from rlhf.engine.packing import PackedRow, even_micro_batches, pack
from rlhf.engine.sharding import Shards
from rlhf.errors import UserError
from rlhf.models.classes import widest_layer_config
from rlhf.models.loading import Loaded, Placement
from rlhf.models.saving import save_model

DUMMY = TokenSequence(np.zeros(2, np.int32), np.zeros(1, np.int32))

Examples = Sequence[Sequence[TokenSequence]]  # an example's sequences always share a micro-batch
Work = Callable[[list[int]], Tensor]  # from the indices of a micro-batch's examples
MicroBatchResults = list[tuple[list[int], Tensor]]  # each micro-batch's indices, and its result


class Network:
    """A loaded model. Its results are flat: one row for each output position, in the order of the sequences."""

    def __init__(
        self, load: Callable[[Placement], Loaded], dist: DistributedContext, config: SharedConfig, train: bool
    ) -> None:
        self.dist, self.config, self.trains = dist, config, train
        self.packed = self.shares_prefixes = self.varlen = self._independent = False
        self.rope_boundary: int | None = None
        if train and dist.fsdp and config.lora:
            say_once("Under LoRA nothing is sharded: each rank holds the frozen base and the adapters.")
        self._load(load)
        if dist.dtype == torch.float16 and not self.probe(self.hidden).isfinite().all():
            if config.precision == "fp16":
                raise UserError(f"{self.core.name_or_path} overflows in fp16; set precision to fp32 or auto.")
            self._reload_in_fp32(load, "overflows in fp16")  # as Gemma 3 does, with activations beyond 65,504
        elif config.precision == "auto" and dist.dtype != torch.float32 and not self.tolerates_half_precision():
            self._reload_in_fp32(load, "is too sensitive to rounding for half precision")  # as the small Pythias are
        self.loss_scale = LossScale() if train and self.dist.dtype == torch.float16 else None
        self.shape = widest_layer_config(self.core.config)
        self.named_parameters = {name: each for name, each in self.core.named_parameters() if each.requires_grad}
        self.budget = Budget(self.shape, self.dist, config, self.parameters)
        self.stock_attention = self.core.config._attn_implementation
        self._enable_fast_paths()
        self.rope_boundary = rope_boundary(self.shape)
        # These change the model during a forward pass, so two micro-batches cannot run at once.
        self._serial = bool(self.rope_boundary) or any(isinstance(each, ParamWrapper) for each in self.core.modules())

    def _load(self, load: Callable[[Placement], Loaded]) -> None:
        dist, shard = self.dist, self.trains and self.dist.fsdp and not self.config.lora
        say_once(describe_device(dist.device, dist.dtype))
        device = torch.device("cpu") if shard else dist.device  # sharding moves it a layer at a time
        with memory.oom_as_user_error():
            self.loaded = load(Placement(device, dist.dtype, bool(self.config.quantize)))
        self.shards = Shards(self.core, dist) if shard else None

    def tolerates_half_precision(self) -> bool:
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
        """Micro-batches that run at once. Each holds its own gradients, which is too much if all weights train."""
        light = (self.config.lora or not torch.is_grad_enabled()) and not self._serial
        return cpu_workers(self.dist.device) if light and not (self.shards or self.budget.shrunk) else 1

    def outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """This kind of model's output, computed through all of its weights."""
        raise NotImplementedError

    def attend_over(self, layout: PackedRow) -> attention.Attend:
        return (VarlenAttention if self.varlen else attention.TreeAttention)(layout, self.dist.device)

    @property
    def chunks_logits(self) -> bool:
        """Whether logits are computed in chunks, and never for a whole micro-batch."""
        return True

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The weights that train."""
        return list(self.named_parameters.values())

    def micro_batches(self, *kinds: Examples) -> list[list[int]]:
        """Indices of the examples in each micro-batch, counted through all the kinds, which are never mixed."""
        batches, start = [], 0
        for examples in filter(None, kinds):
            inputs = [[sequence.inputs for sequence in example] for example in examples]
            own = even_micro_batches(inputs, self.budget.tokens(self.chunks_logits), self.shares_prefixes, self.workers)
            batches += [[start + at for at in batch] for batch in own]
            start += len(examples)
        return batches

    def run_micro_batches(self, work: Work, *kinds: Examples) -> MicroBatchResults:
        """Run `work` on each micro-batch. If its result has a gradient, backpropagate its first element, the loss.

        On a model that trains, every rank must call this, with any number of examples. All of a step's work goes in
        one call, because a retry begins by clearing the gradients.
        """

        def run(scale: float) -> MicroBatchResults:
            if self.shards:
                return self._run_sharded(self.shards, work, kinds, scale)
            locally = partial(self._run_locally, work, kinds, scale)
            return self.dist.on_every_process(locally) if self.trains and not self._independent else locally()

        if self.loss_scale and torch.is_grad_enabled():
            return self.loss_scale.backward(run, self.parameters, self.dist)
        return run(1.0)

    def _run_locally(self, work: Work, kinds: Sequence[Examples], scale: float) -> MicroBatchResults:
        lengths = [sum(len(sequence.ids) for sequence in example) for examples in kinds for example in examples]

        def plan() -> tuple[Callable[[], MicroBatchResults], int]:
            batches = self.micro_batches(*kinds)
            largest = max((sum(lengths[at] for at in batch) for batch in batches), default=0)
            divisible = len(batches) < len(lengths) or self.workers > 1
            return (
                lambda: list(zip(batches, backward(self.workers, work, batches, self.parameters, scale), strict=True)),
                min(largest, self.budget.tokens(self.chunks_logits)) * divisible,
            )

        return self.budget.retry_smaller(plan)

    def _run_sharded(self, shards: Shards, work: Work, kinds: Sequence[Examples], scale: float) -> MicroBatchResults:
        """Each micro-batch all-gathers weights, so a rank with fewer of them runs dummy ones of zero weight."""
        batches = self.micro_batches(*kinds)
        dummies: list[list[int]] = [[]] * (self.dist.all_reduce_max(len(batches)) - len(batches))

        def run(batch: list[int]) -> Tensor:
            return shards.run(lambda: work(batch) if batch else self.outputs([DUMMY]).sum()[None] * 0)

        return list(zip(batches, backward(1, run, batches + dummies, self.parameters, scale), strict=False))

    @torch.no_grad()
    def map_sequences(
        self, function: Callable[[list[TokenSequence]], Tensor], sequences: Sequence[TokenSequence]
    ) -> list[Tensor]:
        """Apply a flat function to any number of sequences, in micro-batches, and split its rows by sequence."""
        results: dict[int, Tensor] = {}
        examples = [[sequence] for sequence in sequences]
        for batch, flat in self.run_micro_batches(lambda batch: function([sequences[at] for at in batch]), examples):
            results.update(zip(batch, flat.split([len(sequences[at].output_positions) for at in batch]), strict=True))
        return [results[at] for at in range(len(sequences))]

    @contextmanager
    def unsharded(self, *, saving: bool = False) -> Iterator[None]:
        """Within this, a sharded model is gathered, and ranks may use it independently; or the first may save it."""
        loaded, shards, independent = self.loaded, self.shards, self._independent
        with shards.unsharded(saving) if shards else nullcontext() as gathered:
            try:
                self._independent = True
                if shards:
                    self.loaded, self.shards = replace(loaded, model=gathered, core=gathered), None
                yield
            finally:
                self.loaded, self.shards, self._independent = loaded, shards, independent

    def save(self, tokenizer: Any, folder: Path, **metadata: Any) -> None:
        save_model(self.loaded, tokenizer, folder, **metadata)

    def hidden(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The last hidden states, [N, E]."""
        return self.forward(self.core.base_model, lambda output: output.last_hidden_state, sequences)

    def forward(self, model: Callable, select: Callable[[Any], Tensor], sequences: Sequence[TokenSequence]) -> Tensor:
        """The part of the model's output that `select` picks, at the output positions."""
        model = partial(model, use_cache=False)
        long = [len(sequence.inputs) > (self.rope_boundary or math.inf) for sequence in sequences]
        if not self.rope_boundary or (len(set(long)) == 1 and not self.shards):  # all ranks must run the same passes
            return self._forward_once(model, select, sequences)
        groups = [[p for p, own in zip(sequences, long, strict=True) if own == side] for side in (False, True)]
        outputs = [self._forward_once(model, select, group or [DUMMY])[: None if group else 0] for group in groups]
        order = np.argsort(np.repeat(long, [len(sequence.output_positions) for sequence in sequences]), kind="stable")
        return torch.cat(outputs)[self.tensor(np.argsort(order))]

    def _forward_once(self, model: Callable, select: Callable, sequences: Sequence[TokenSequence]) -> Tensor:
        if not self.packed:
            inputs, index = self.padded(sequences)
            with self.dist.autocast():
                return select(model(**inputs))[index]
        layout = pack([sequence.inputs for sequence in sequences], self.shares_prefixes)
        indices = np.concatenate([path[s.output_positions] for path, s in zip(layout.paths, sequences, strict=True)])
        ids, positions = self.tensor(layout.ids)[None], self.tensor(layout.positions)[None]
        with self.dist.autocast():
            row = select(model(input_ids=ids, position_ids=positions, attend=self.attend_over(layout))).squeeze(0)
        return row.index_select(0, self.tensor(indices))

    def run_row(self, ids: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        output = self.core.base_model(input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
        return output.last_hidden_state.squeeze(0)

    def padded(
        self, sequences: Sequence[TokenSequence], pad_id: int = 0
    ) -> tuple[dict[str, Tensor], tuple[Tensor, Tensor]]:
        """Inputs padded on the right, which shifts no position; and the index of the output positions."""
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
        positions = np.concatenate([sequence.output_positions for sequence in sequences])
        return inputs, (self.tensor(rows), self.tensor(positions))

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
        sequences = [TokenSequence(ids, np.arange(2, len(ids))) for ids in self.probe_ids()]
        return self.without_gradients(lambda: function(sequences))

    def probe_outputs(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """What a fast path must reproduce from plain transformers."""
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
