"""One side of one row, in a process of its own: python -m benchmarks.speed.side FOLDER, which holds job.json."""

import importlib
import json
import resource
import sys
from pathlib import Path

import torch

from benchmarks.speed.work import Work

if __name__ == "__main__":
    folder, on_gpu = Path(sys.argv[1]), torch.cuda.is_available()
    job = json.loads((folder / "job.json").read_text())
    module, function = job["side"].split(".")
    side = importlib.import_module(f"benchmarks.speed.{module}")
    work = getattr(side, "Task", Work)(**job["work"])
    if on_gpu and getattr(work, "memory_limit", None):
        card = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(work.memory_limit * 2**30 / card, 1.0))
    seconds, done = getattr(side, function)(work, folder, **job["settings"])
    peak = torch.cuda.max_memory_reserved() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    (folder / "result.json").write_text(json.dumps({"seconds": seconds, "done": done, "peak": peak / 2**30}))
