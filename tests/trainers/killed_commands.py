"""SIGKILL each command before random changes to the disk, and repeat it: python -m tests.trainers.killed_commands KILLS

It runs in a project's folder. Each attempt is a fork of this process, which has only imported.
"""

import os
import random
import shutil
import signal
import sys
import traceback
from pathlib import Path

import trl.chat_template_utils  # noqa: F401

import rlhf.exporting.write
import rlhf.pipeline  # noqa: F401
from rlhf.cli import main
from rlhf.models.quantized import import_bnb_safely
from tests import tiny
from tests.trainers.test_runs import metrics

COMMANDS = [
    "run recipe.yaml --sft.lora null",
    "run recipe.yaml --sft.lora null --extend ppo --ppo.iterations 7",
    "run recipe.yaml --from sft --sft.epochs 2",
    "export run/ppo --output exported",
]
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.copyfile")


def attempt(command, folder, kill_at=None):
    """How many changes the command made to the disk, or None if it was killed before the one numbered `kill_at`."""
    read, write = os.pipe()
    if not (child := os.fork()):
        changes = 0

        def watch(event, arguments):
            nonlocal changes
            writes = (
                event == "open" and isinstance(arguments[0], str | Path) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            )
            if (writes or event in CHANGES) and os.path.abspath(arguments[0]).startswith(os.getcwd()):
                if changes == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                changes += 1

        try:
            os.chdir(folder)
            sys.addaudithook(watch)
            status = main(command.split())
        except BaseException:
            traceback.print_exc()
            status = 1
        os.write(write, str(changes).encode())
        os._exit(status)
    os.close(write)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"{command} failed"
    with os.fdopen(read) as pipe:
        return int(pipe.read()) if status == 0 else None


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def assert_alike(ours, theirs, title):
    assert listing(ours) == listing(theirs), (title, set(listing(ours)) ^ set(listing(theirs)))
    for path in theirs.rglob("*model.safetensors"):
        assert path.read_bytes() == (ours / path.relative_to(theirs)).read_bytes(), (title, path)
    for path in theirs.rglob("metrics.jsonl"):
        assert metrics(path.parent) == metrics(ours / path.parent.relative_to(theirs)), (title, path)
    for path in theirs.rglob("samples.jsonl"):
        assert tiny.rows_of(path) == tiny.rows_of(ours / path.relative_to(theirs)), (title, path)


if __name__ == "__main__":
    import_bnb_safely()
    sys.dont_write_bytecode, rng, before = True, random.Random(0), Path.cwd()
    for number, command in enumerate(COMMANDS):
        unbroken = shutil.copytree(before, before.parent / f"unbroken-{number}")
        changes = attempt(command, unbroken)
        # The first changes and the last are the moves and the clearing up, where the order matters most.
        places = sorted(range(changes), key=lambda at: rng.random() * (1 + min(at, changes - 1 - at) // 12))
        for kill_at in places[: int(sys.argv[1])]:
            broken = shutil.copytree(before, before.parent / "broken")
            assert attempt(command, broken, kill_at) is None
            if not attempt(command, broken, rng.randrange(changes)):
                attempt(command, broken)
            assert_alike(broken, unbroken, f"{command}, killed at {kill_at}")
            shutil.rmtree(broken)
        before = unbroken
