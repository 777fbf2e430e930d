"""Enabling each fast path of a model only if it reproduces plain transformers' outputs on a few short sequences."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlhf.console import say_once
from rlhf.engine import attention
from rlhf.engine.cuda.varlen import varlen_is_supported
from rlhf.engine.packable import AttentionCalls, has_other_token_mixing
from rlhf.engine.packing import pack
from rlhf.engine.self_check import matches_plain
from rlhf.models.folders import silence_libraries

if TYPE_CHECKING:
    from rlhf.engine.network import Network


class FastPathCheck:
    """Create this while every fast path is off: it records the outputs of plain transformers as the reference."""

    def __init__(self, network: "Network") -> None:
        self.network, self.dtype = network, network.dist.dtype
        self.expected = network.probe(network.probe_outputs)

    def matches(self, fast_path: str) -> bool:
        """Whether the network, with its current fast paths, still matches the reference outputs."""
        fallback_message = f"{self.network.core.name_or_path} runs without {fast_path}"
        return matches_plain(lambda: [self._outputs()], [self.expected], self.dtype, fallback_message)

    def _outputs(self) -> Tensor:
        """In half precision, rounding can route a token to other experts, so the worst 25% of rows are ignored."""
        rows = self.network.probe(self.network.probe_outputs)
        errors = (rows - self.expected).float().norm(dim=1, keepdim=True)
        outliers = errors > errors.sort(0).values[len(errors) * 3 // 4]
        return rows if self.dtype == torch.float32 else torch.where(outliers, self.expected, rows)

    def try_packing(self) -> None:
        network = self.network
        if has_other_token_mixing(network.core, network.shape):
            return
        with silence_libraries():
            network.core.set_attn_implementation(attention.NAME)
            if calls := self._attention_calls():
                supported = partial(varlen_is_supported, network.dist.device, self.dtype)
                network.varlen = calls.supports_flash and all(map(supported, calls.head_sizes))
                network.packed = network.shares_prefixes = True
                if not self.matches("shared prefixes"):
                    network.shares_prefixes = False
                    network.packed = self.matches("packing")
            if not network.packed:
                network.core.set_attn_implementation(network.stock_attention)

    def _attention_calls(self) -> AttentionCalls | None:
        """Record the layers' attention calls. Returns None unless our attention function can serve every layer."""
        network, row = self.network, pack(self.network.probe_ids()[2:])
        forward = partial(network.run_row, network.tensor(row.ids), network.tensor(row.positions))
        tree = attention.TreeAttention(row, network.dist.device)
        try:
            with network.dist.autocast():
                calls = AttentionCalls(tree, lambda attend: network.without_gradients(partial(forward, attend)))
        except (NotImplementedError, TypeError, AttributeError, ValueError):  # the model does not forward `attend`
            if network.shards:
                network.shards.root.reset_iter_state()
            return None
        return calls if calls.covers_all_layers(network.shape) else None

    def announce(self, role: str) -> None:
        paths, family = self.network.fast_paths(), self.network.core.config.model_type
        enabled, disabled = (", ".join(name for name, on in paths.items() if on == wanted) for wanted in (True, False))
        say_once(f"Fast paths of the {family} {role}: {enabled or 'none'}." + f" Not {disabled}." * bool(disabled))
