"""`rlhf plan`: what a recipe takes on a card, or what a compute budget buys."""

import argparse
import json
import math
from dataclasses import asdict
from typing import Any

from rlhf.cli import COMMANDS
from rlhf.console import show, working
from rlhf.errors import UserError
from rlhf.planning.chinchilla import flops_of, optimum


def main(name: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(f"rlhf {name}", description=COMMANDS[name][1], allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true", help="Print the figures as JSON.")
    add = parser.add_argument_group("rlhf plan RECIPE [--KEY VALUE ...], with any of a recipe's overrides").add_argument
    add("--gpu-memory", type=float, metavar="GIB", help="Of each card. Default: this machine's GPU, or else its CPU.")
    add("--gpus", type=int, default=1, help="With several, a stage whose weights all train is taken to be sharded.")
    add = parser.add_argument_group("rlhf plan, for the best size to pretrain on a budget").add_argument
    add("--flops", type=float, help="The whole budget, such as 5.76e23.")
    add("--gpu-hours", type=float, help="Or the budget in hours of one GPU,")
    add("--peak-tflops", type=float, help="whose peak rate is this,")
    add("--utilisation", "--utilization", type=float, help="and of which this share does useful work.")
    recipe = arguments[0] if arguments and not arguments[0].startswith("-") else None
    options, overrides = parser.parse_known_args(arguments[bool(recipe) :])
    hours = (options.gpu_hours, options.peak_tflops, options.utilisation)
    ways = [recipe is not None, options.flops is not None, hours != (None,) * 3]
    if sum(ways) != 1 or (ways[2] and None in hours) or (overrides and not recipe):
        raise UserError("give a RECIPE first; or --flops; or all of --gpu-hours, --peak-tflops and --utilisation.")
    if recipe:
        return _for_recipe(recipe, overrides, options)
    best = optimum(flops_of(*hours) if ways[2] else options.flops)
    words = f"{best.flops:.3g} FLOPs buy {_count(best.parameters)} parameters and {_count(best.tokens)} tokens"
    show(json.dumps(asdict(best)) if options.json else f"{words}, by Chinchilla's rule for pretraining.")


def _for_recipe(name: str, overrides: list[str], options: Any) -> None:
    from rlhf.recipe.loading import load_recipe

    if options.gpus < 1 or not (options.gpu_memory is None or 0 < options.gpu_memory < math.inf):
        raise UserError("--gpus and --gpu-memory must be above 0.")
    recipe = load_recipe(name, overrides)
    from rlhf.planning.plan import hardware_of, limit_of, plan

    hardware = hardware_of(options.gpu_memory, options.gpus)
    with working("reading the data"):
        plans, limit = plan(recipe, hardware), limit_of(hardware)
    if options.json:
        return show(json.dumps({"limit": limit, "stages": {stage: asdict(each) for stage, each in plans.items()}}))
    where = f"{hardware.gpus} x {limit:.0f} GiB of GPU" if hardware.gpu_memory else f"this CPU, with {limit:.0f} GiB"
    lines = [f"Estimates for {where}.", "", f"{'':<10}{'steps':>8}{'tokens':>9}{'FLOPs':>10}{'GiB':>8}"]
    for stage, each in plans.items():
        figures = f"{each.steps:>8,}{_count(each.tokens):>9}{each.flops:>10.1e}{each.memory:>8.1f}"
        lines.append(f"{stage:<10}{figures}  {'fits' if each.fits else 'does not fit'}")
    for stage, each in plans.items():
        lines += ["", f"{stage}: " + "; ".join(f"{use} {size:.1f}" for use, size in each.parts.items() if size)]
        lines += [f"  To fit, {way}." if at == 0 else f"  Or {way}." for at, way in enumerate(each.ways_out)]
    show("\n".join(lines))


def _count(number: float) -> str:
    unit, letter = next(
        pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= pair[0] or pair[0] == 1
    )
    return f"{float(f'{number / unit:.3g}'):g}{letter}"
