"""Time to the same held-out reward, beside TRL. docs/performance.md has the method.

python -m benchmarks.speed.race OPENINGS                   # records our curves, and times both sides
python -m benchmarks.speed.race OPENINGS --record 1e-3 0   # adds TRL's curve at this learning rate and seed
"""

import argparse
import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.speed.learning import Task
from benchmarks.speed.measure import run_side

CURVES = Path(__file__).with_name("trl_curves.jsonl")
SEEDS = (0, 1, 2)
REWARD = {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "POSITIVE", "logit": True}
SENTIMENT = Task("distilbert/distilgpt2", "", REWARD, goal=5.0, max_new_tokens=24)


def run(side, task):
    with TemporaryDirectory() as scratch:
        if result := run_side(f"learning.{side}", task, {}, scratch):
            return result
    raise SystemExit(1)


def arrival(points, goal):
    """The episodes and the KL at which the reward first reaches `goal`, between the two looks around it."""
    for before, after in pairwise(points):
        if after[1] >= goal:
            return [float(np.interp(goal, [before[1], after[1]], [before[at], after[at]])) for at in (0, 2)]
    return [np.inf, np.nan]


def report(name, curves, task, side):
    """Print a side's row, and return its mean seconds to the goal."""
    each = median(run(side, replace(task, every=0, most=96))["seconds"])
    episodes, kls = zip(*(arrival(points, task.goal) for points in curves), strict=True)
    print(f"{name}: {each:.3f} s an episode; episodes {np.round(episodes)}; KL {np.round(kls, 1)}", flush=True)
    return each * mean(episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("openings", help="the openings of film reviews, one a line")
    parser.add_argument("--record", nargs=2, metavar=("RATE", "SEED"))
    parser.add_argument("--rate", type=float, help="our learning rate, in place of the default")
    options = parser.parse_args()
    task = replace(SENTIMENT, prompts=str(Path(options.openings).resolve()))
    if options.record:
        rate, seed = float(options.record[0]), int(options.record[1])
        points = run("trl", replace(task, seed=seed, settings={"learning_rate": rate}))["done"]
        with CURVES.open("a") as file:
            print(json.dumps({"rate": rate, "seed": seed, "points": np.round(points, 2).tolist()}), file=file)
        raise SystemExit
    recorded = [json.loads(line) for line in CURVES.read_text().splitlines()]
    rate = min((row for row in recorded if row["seed"] == 0), key=lambda row: arrival(row["points"], task.goal)[0])[
        "rate"
    ]
    own = replace(task, settings={"learning_rate": options.rate})
    ours = report("rlhf", [run("ours", replace(own, seed=seed))["done"] for seed in SEEDS], own, "ours")
    curves = [row["points"] for row in recorded if row["rate"] == rate]
    theirs = report(f"TRL at {rate}", curves, replace(task, settings={"learning_rate": rate}), "trl")
    print(f"a reward of {task.goal} in {ours:.0f} s against {theirs:.0f} s: {theirs / ours:.1f}x")
