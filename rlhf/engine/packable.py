"""Whether a model can be packed: its tokens must interact only through attention that our function can replace.

The outputs are compared afterwards too, but a short probe would miss a window or a chunk longer than itself.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rlhf.engine.attention import Attend, AttentionOptions
from rlhf.models.classes import text_decoder

PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}
MAX_FLASH_HEAD_DIM = 256


def has_other_token_mixing(core: Any, config: Any) -> bool:
    """Whether tokens also interact through recurrence, convolution, or chunked or sparse attention."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in text_decoder(core).modules())
    return bool(layer_types - PACKABLE_LAYER_TYPES or convolves or getattr(config, "attention_chunk_size", None))


class AttentionCalls:
    """The calls that a model's layers make to the attention function, recorded over one forward pass."""

    def __init__(self, attend: Attend, run: Callable[[Attend], Tensor]) -> None:
        self.layer_options: dict[int, AttentionOptions] = {}
        self.head_sizes: set[int] = set()

        def recording(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            self.layer_options[layer] = options
            self.head_sizes.add(query.shape[-1])
            return attend(layer, query, key, value, options)

        run(recording)

    def covers_all_layers(self, config: Any) -> bool:
        """Whether every layer called, passing its sliding window. Some models put the window only in their mask."""
        window = getattr(config, "sliding_window", None)
        window = window and window < getattr(config, "max_position_embeddings", math.inf)
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        sliding = [layer for layer, kind in enumerate(layer_types) if window and kind == "sliding_attention"]
        windowed = {layer for layer, options in self.layer_options.items() if options.window}
        return len(self.layer_options) >= len(layer_types) and windowed.issuperset(sliding)

    @property
    def supports_flash(self) -> bool:
        plain = all(options.is_plain for options in self.layer_options.values())
        return plain and max(self.head_sizes) <= MAX_FLASH_HEAD_DIM


def rope_boundary(config: Any) -> int | None:
    """The sequence length above which LongRoPE switches frequencies, which it does for a whole batch at once."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
