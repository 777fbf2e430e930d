"""`make gpu-check`: everything that needs a GPU, from a bare checkout and with no network.

Every check runs in a process of its own and a failure stops none of the others, so one visit reports them all.
Without a GPU the same checks run on the CPU, at toy size.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS, BUILD = ROOT / "wheels", ROOT / "build"
FOLDER, SITE = BUILD / "gpu-check", BUILD / "gpu-site"
WORKERS = str(min(os.cpu_count() or 1, 8))
RLHF = "-m rlhf"
# For each step, its checks: a name, and Python's arguments. The plainest come first.
STEPS = {
    "commands": {
        "machine": "-m tests.cuda.project",
        "sft": f"{RLHF} sft recipe.yaml",
        "reward": f"{RLHF} reward recipe.yaml",
        "ppo": f"{RLHF} ppo recipe.yaml",
        "sample": f"{RLHF} sample run/ppo --prompts answers.jsonl --output samples.jsonl",
        "score": f"{RLHF} score run/reward votes.jsonl",
        "compare": f"{RLHF} compare run/sft run/ppo --prompts answers.jsonl --judge run/reward",
        "chat": f"{RLHF} chat run/ppo",
        "export": f"{RLHF} export run/ppo --output exported",
    },
    "tests": {"tests": f"-m pytest -q -m gpu -n {WORKERS} ../../tests/cuda ../../tests/trainers/test_quantized.py"},
    "ranks": {"ranks": "-m pytest -q -m gpu -n 2 ../../tests/trainers/test_ranks.py"},
    "1b": {"1b": "-m benchmarks.speed.gpu 1b"},
    "8b": {"8b": "-m benchmarks.speed.gpu 8b"},
}


def install_missing_wheels():
    """Beside the environment and not into it. The benchmark's peer, an older TRL, has a folder of its own."""
    for wheel in sorted(WHEELS.glob("*.whl")):
        package = wheel.name.partition("-")[0]
        target = BUILD / "trl-ppo" if wheel.name.startswith("trl-1.12.") else SITE
        if not (target / package).exists() and (package == "trl" or not find_spec(package)):
            options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--upgrade", "--target", target]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel])


def passes(name, arguments, timeout):
    """Run one check, and print its output."""
    paths = [str(ROOT), str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "ACCELERATE_USE_CPU": "0"}
    print(f"\n==== {name}: python {arguments}", flush=True)
    with subprocess.Popen(
        [sys.executable, *arguments.split()],
        cwd=FOLDER,
        env=os.environ | settings | {"HF_HUB_OFFLINE": "1"},
        stdin=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as check:
        try:
            check.communicate(b"red cat\n", timeout)  # for `rlhf chat`
        except subprocess.TimeoutExpired:
            print(f"{name} was stopped after {timeout:g} s.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(check.pid, signal.SIGKILL)
    return check.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"default: {' '.join(STEPS)}")
    parser.add_argument("--timeout", type=float, default=900, help="seconds that one check may take")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}; the steps are {', '.join(STEPS)}")
    steps, results = options.steps or list(STEPS), {}
    install_missing_wheels()
    if "commands" in steps:
        shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, arguments in (check for step in steps for check in STEPS[step].items()):
        start = time.perf_counter()
        results[name] = passes(name, arguments, options.timeout), time.perf_counter() - start
    print("\n==== summary")
    for name, (passed, seconds) in results.items():
        print(f"{name:<10}{'passed' if passed else 'FAILED'}{seconds:6.0f} s")
    return all(passed for passed, _ in results.values())


if __name__ == "__main__":
    raise SystemExit(not main())
