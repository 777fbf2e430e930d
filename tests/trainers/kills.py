"""SIGKILL a stage at random moments, and rerun it: python -m tests.trainers.kills MODEL FOLDER KILLS

Each attempt is a fork of this process, which has imported everything and computed nothing.
"""

import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from rlhf import Guard
from rlhf.models.quantized import import_bnb_safely
from rlhf.runs import checkpoints
from rlhf.trainers.loop import TrainingLoop
from tests.trainers.stages import STAGES, trainer

LONGER = {stage: {"epochs": 12} for stage in STAGES} | {"ppo": {"iterations": 24, "guard": Guard(3, replies=8)}}


def noisy(prompts, replies):
    return [reply.count("o") + random.random() for reply in replies]


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def arm(rng, step_seconds):
    """A third of the kills come while a checkpoint is half written or between its renames; others at any time."""
    save, resume, rename, way = checkpoints.save_file, TrainingLoop._resume, Path.replace, rng.randrange(6)
    saves = iter(range(rng.randint(1, 2), 0, -1))

    def half_save(tensors, path, metadata):
        save(tensors, path, metadata)
        if next(saves) == 1:
            os.truncate(path, rng.randrange(path.stat().st_size))
            kill()

    def timed_resume(*arguments):
        threading.Timer(rng.uniform(0, 2 * step_seconds), kill).start()
        return resume(*arguments)

    if way == 0:
        checkpoints.save_file = half_save
    elif way == 1:
        Path.replace = lambda path, to: (rename(path, to), "previous" in to.name and kill())[0]
    else:
        TrainingLoop._resume = timed_resume


def attempt(stage, model, folder, prepare=lambda: None):
    """Whether it finished."""
    if not (child := os.fork()):
        try:
            prepare()
            trainer(stage, model, folder, noisy, save_every=1, **LONGER[stage]).train()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


if __name__ == "__main__":
    model, folder, kills = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    import_bnb_safely()
    for stage in STAGES:
        start = time.perf_counter()
        assert attempt(stage, model, folder / f"whole-{stage}")
        step_seconds, killed, runs = (time.perf_counter() - start) / (kills + 2), 0, 0
        while killed < kills:  # a run that outlives its kills is followed by another
            rng = random.Random(f"{stage} {killed} {runs}")
            finished = attempt(stage, model, folder / f"{stage}-{runs}", lambda: arm(rng, step_seconds))  # noqa: B023
            killed, runs = killed + (not finished), runs + finished
        assert attempt(stage, model, folder / f"{stage}-{runs}")
