"""Switching on each of a model's fast paths, if it leaves a few short sequences' outputs as they were."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlhf.console import say_once
from rlhf.engine import attention
from rlhf.engine.cuda.varlen import varlen_works
from rlhf.engine.packable import AttentionCalls, mixes_otherwise
from rlhf.engine.packing import pack
from rlhf.engine.self_check import matches_plain
from rlhf.models.folders import quietly

if TYPE_CHECKING:
    from rlhf.engine.network import Network


class FastPathCheck:
    """Make it while every fast path is off, so that what it holds them to is plain transformers."""

    def __init__(self, network: "Network") -> None:
        self.network, self.dtype = network, network.dist.dtype
        self.plain = network.probe(network.evidence)

    def holds(self, part: str) -> bool:
        """Whether the network, as it is now set, still gives the same."""
        otherwise = f"{self.network.core.name_or_path} runs without {part}"
        return matches_plain(lambda: [self._evidence()], [self.plain], self.dtype, otherwise)

    def _evidence(self) -> Tensor:
        """Rounding to half precision can send a token to other experts, so there the worst quarter is excused."""
        rows = self.network.probe(self.network.evidence)
        gaps = (rows - self.plain).float().norm(dim=1, keepdim=True)
        excused = gaps > gaps.sort(0).values[len(gaps) * 3 // 4]
        return rows if self.dtype == torch.float32 else torch.where(excused, self.plain, rows)

    def try_packing(self) -> None:
        network = self.network
        if mixes_otherwise(network.core, network.shape):
            return
        with quietly():
            network.core.set_attn_implementation(attention.NAME)
            if calls := self._attention_calls():
                works = partial(varlen_works, network.dist.device, self.dtype)
                network.varlen = calls.suit_flash and all(map(works, calls.head_sizes))
                network.packed = network.shares_prefixes = True
                if not self.holds("shared prefixes"):
                    network.shares_prefixes = False
                    network.packed = self.holds("packing")
            if not network.packed:
                network.core.set_attn_implementation(network.stock_attention)

    def _attention_calls(self) -> AttentionCalls | None:
        """None unless every layer's attention can be ours."""
        network, layout = self.network, pack(self.network.probe_ids()[2:])
        row = partial(network.run_row, network.tensor(layout.ids), network.tensor(layout.positions))
        tree = attention.TreeAttention(layout, network.dist.device)
        try:
            with network.dist.autocast():
                calls = AttentionCalls(tree, lambda attend: network.without_gradients(partial(row, attend)))
        except (NotImplementedError, TypeError, AttributeError, ValueError):  # a model that does not pass `attend` on
            if network.shards:
                network.shards.root.reset_iter_state()
            return None
        return calls if calls.cover(network.shape) else None

    def announce(self, role: str) -> None:
        parts, family = self.network.fast_paths(), self.network.core.config.model_type
        has, lacks = (", ".join(name for name, on in parts.items() if on == wanted) for wanted in (True, False))
        say_once(f"Fast paths of the {family} {role}: {has or 'none'}." + f" Not {lacks}." * bool(lacks))
