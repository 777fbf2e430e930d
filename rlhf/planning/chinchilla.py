"""The compute-optimal model size for a pretraining budget (Hoffmann et al., 2022): C = 6ND, with D = 20N."""

import math
from dataclasses import dataclass

from rlhf.errors import UserError

FLOPS_PER_PARAMETER_PER_TOKEN, TOKENS_PER_PARAMETER = 6, 20


@dataclass(frozen=True)
class Optimum:
    flops: float
    parameters: float
    tokens: float


def compute_optimal(flops: float) -> Optimum:
    if not 0 < flops < math.inf:
        raise UserError(f"the budget must be above 0 FLOPs, and finite; it is {flops:g}.")
    parameters = math.sqrt(flops / (FLOPS_PER_PARAMETER_PER_TOKEN * TOKENS_PER_PARAMETER))
    return Optimum(flops, parameters, TOKENS_PER_PARAMETER * parameters)


def budget_flops(gpu_hours: float, peak_tflops: float, utilisation: float) -> float:
    if not 0 < utilisation <= 1:
        raise UserError(f"--utilisation is a fraction of the peak, above 0 and at most 1, not {utilisation:g}.")
    if min(gpu_hours, peak_tflops) <= 0:
        raise UserError("--gpu-hours and --peak-tflops must be above 0.")
    return gpu_hours * 3600 * peak_tflops * 1e12 * utilisation
