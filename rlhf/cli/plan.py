"""`rlhf plan`: the memory and compute that a recipe needs, or the model size that a compute budget buys."""

import argparse
import json
import math
from dataclasses import asdict
from typing import Any

from rlhf.cli import COMMANDS
from rlhf.console import show, working
from rlhf.errors import UserError
from rlhf.planning.chinchilla import budget_flops, compute_optimal


def main(name: str, arguments: list[str]) -> None:
    # Not cli/parser.py: jsonargparse has no parse_known_args, which passes the overrides on to the recipe.
    parser = argparse.ArgumentParser(f"rlhf {name}", description=COMMANDS[name][1], allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true", help="Print the estimates as JSON.")
    add = parser.add_argument_group("rlhf plan RECIPE [--KEY VALUE ...], with any of a recipe's overrides").add_argument
    add("--gpu-memory", type=float, metavar="GIB", help="Per GPU. Default: this machine's GPU, or else its CPU.")
    add("--gpus", type=int, default=1, help="With several, full fine-tuning is assumed to be sharded.")
    add = parser.add_argument_group("rlhf plan, for the best size to pretrain on a budget").add_argument
    add("--flops", type=float, help="The total budget, such as 5.76e23.")
    add("--gpu-hours", type=float, help="Or the budget in hours of one GPU,")
    add("--peak-tflops", type=float, help="whose peak rate is this,")
    add("--utilisation", "--utilization", type=float, help="and of which this fraction does useful work.")
    recipe = arguments[0] if arguments and not arguments[0].startswith("-") else None
    options, overrides = parser.parse_known_args(arguments[bool(recipe) :])
    hours = (options.gpu_hours, options.peak_tflops, options.utilisation)
    modes = [recipe is not None, options.flops is not None, hours != (None,) * 3]
    if sum(modes) != 1 or (modes[2] and None in hours) or (overrides and not recipe):
        raise UserError("give a RECIPE first; or --flops; or all of --gpu-hours, --peak-tflops and --utilisation.")
    if recipe:
        return _plan_recipe(recipe, overrides, options)
    best = compute_optimal(budget_flops(*hours) if modes[2] else options.flops)
    parameters, tokens = _abbreviate(best.parameters), _abbreviate(best.tokens)
    summary = f"{best.flops:.3g} FLOPs buy {parameters} parameters and {tokens} tokens"
    show(json.dumps(asdict(best)) if options.json else f"{summary}, by Chinchilla's rule for pretraining.")


def _plan_recipe(name: str, overrides: list[str], options: Any) -> None:
    from rlhf.recipe.loading import load_recipe

    if options.gpus < 1 or not (options.gpu_memory is None or 0 < options.gpu_memory < math.inf):
        raise UserError("--gpus and --gpu-memory must be above 0.")
    recipe = load_recipe(name, overrides)
    from rlhf.planning.plan import detect_hardware, memory_limit, plan

    hardware = detect_hardware(options.gpu_memory, options.gpus)
    with working("reading the data"):
        plans, limit = plan(recipe, hardware), memory_limit(hardware)
    if options.json:
        return show(json.dumps({"limit": limit, "stages": {stage: asdict(cost) for stage, cost in plans.items()}}))
    where = f"{hardware.gpus} x {limit:.0f} GiB of GPU" if hardware.gpu_memory else f"this CPU, with {limit:.0f} GiB"
    lines = [f"Estimates for {where}.", "", f"{'':<10}{'steps':>8}{'tokens':>9}{'FLOPs':>10}{'GiB':>8}"]
    for stage, cost in plans.items():
        columns = f"{cost.steps:>8,}{_abbreviate(cost.tokens):>9}{cost.flops:>10.1e}{cost.memory:>8.1f}"
        lines.append(f"{stage:<10}{columns}  {'fits' if cost.fits else 'does not fit'}")
    for stage, cost in plans.items():
        lines += ["", f"{stage}: " + "; ".join(f"{use} {size:.1f}" for use, size in cost.parts.items() if size)]
        lines += [f"  To fit, {change}." if i == 0 else f"  Or {change}." for i, change in enumerate(cost.ways_out)]
    show("\n".join(lines))


def _abbreviate(number: float) -> str:
    units = {1e12: "T", 1e9: "B", 1e6: "M", 1e3: "k"}
    unit = next((unit for unit in units if number >= unit), 1)
    return f"{float(f'{number / unit:.3g}'):g}{units.get(unit, '')}"
