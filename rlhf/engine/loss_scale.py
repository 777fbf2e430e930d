"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018), whose small gradients would otherwise underflow to 0.

torch's GradScaler skips a step whose gradients overflow. Here the step is retried at half the scale, because a skipped
step would waste its batch, which may have been expensive to generate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rlhf.engine.distributed import DistributedContext
from rlhf.engine.sharding import is_sharded

GROWTH_INTERVAL = 200  # steps without an overflow, after which the scale doubles
MAX_SCALE = 2.0**24


@dataclass
class LossScale:
    scale: float = 2.0**16
    good_steps: int = 0

    def backward[T](
        self, forward_backward: Callable[[float], T], parameters: Sequence[nn.Parameter], dist: DistributedContext
    ) -> T:
        """Call `forward_backward(scale)` until its scaled gradients are finite, and then unscale them.

        Every process must call this together. They all keep the same scale.
        """
        scale = self.scale
        while True:
            result = forward_backward(scale)
            all_gradients: list[Any] = [p.grad for p in parameters if p.grad is not None]
            gradients = [grad.to_local() if is_sharded(grad) else grad for grad in all_gradients]
            if not dist.all_reduce_max(not nn.utils.get_total_norm(gradients).isfinite()):
                break
            if scale <= 1:  # the scale is not the cause, and the optimiser will skip this step
                return result
            scale /= 2
            for parameter in parameters:
                parameter.grad = None
        if gradients:
            torch._foreach_div_(gradients, scale)
        self.scale, self.good_steps = scale, self.good_steps + 1 if scale == self.scale else 0
        if self.good_steps == GROWTH_INTERVAL:
            self.scale, self.good_steps = min(2 * scale, MAX_SCALE), 0
        return result
