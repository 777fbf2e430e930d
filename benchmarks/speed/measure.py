"""Running both sides of a row in turn, and printing what they took."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import torch

from benchmarks.speed.work import flops, save_reward_model
from rlhf.engine.distributed import DistributedContext

ROOT = Path(__file__).resolve().parents[2]
PEERS = {"ppo": ROOT / "build" / "trl-ppo"}  # the others are installed


def ceiling(precision):
    """FLOP/s of the best of several large products."""
    dist, times = DistributedContext(precision), []
    size = 2048 if dist.device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=dist.device).to(dist.dtype)
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix.t())[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def peer_environment(kind):
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(PEERS.get(kind, ROOT)), str(ROOT), *inherited]),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def run_side(side, work, settings, scratch):
    """`side` is MODULE.FUNCTION in this package, and `work` is a dataclass of that module's."""
    folder = Path(mkdtemp(dir=scratch))
    (folder / "job.json").write_text(json.dumps({"work": asdict(work), "side": side, "settings": settings}))
    command = [sys.executable, "-m", "benchmarks.speed.side", folder]
    environment = peer_environment(None if "ours" in side else work.kind)  # rlhf itself needs the current TRL
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    for line in done.stderr.splitlines():
        if "the fast path" in line:
            print(f"  {line}")
    if done.returncode:
        print(f"  {side} {settings} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
        return None
    return json.loads((folder / "result.json").read_text())


def measure(name, work, tune=False, peers=True):
    """Print a row, and return whether all of it ran. With `tune`, the best of the peer's settings counts."""
    has_peer = peers and PEERS.get(work.kind, ROOT).is_dir()
    print(name + ("" if has_peer or not peers else ": no peer is installed; `make peers` fetches them"), flush=True)
    sides = [("ours", {})] + [("peer", each) for each in work.peers[: None if tune else 1] if has_peer]
    results, top = [], ceiling(work.precision)
    with TemporaryDirectory() as scratch:
        if work.kind in ("ppo", "rloo"):
            save_reward_model(work.model, Path(scratch, "reward"))
        for side, settings in sides:
            if result := run_side(f"{side}.{work.kind}", work, settings, scratch):
                seconds = median(result["seconds"])
                share = flops(work, median(result["done"])) / seconds / top
                each = " ".join(f"{each:.1f}" for each in result["seconds"])
                print(
                    f"  {side} {seconds:6.2f} s ({each}), tokens {result['done']}, peak {result['peak']:.2f} GiB, "
                    f"{share:.0%} of {top / 1e9:,.0f} GFLOP/s {settings or ''}",
                    flush=True,
                )
                results.append((seconds, result["peak"]))
    if len(results) == len(sides) > 1:
        (seconds, peak), (best, its_peak) = results[0], min(results[1:])
        print(f"  {best / seconds:.2f}x as fast, in {peak / its_peak:.0%} of the memory", flush=True)
    return len(results) == len(sides)
