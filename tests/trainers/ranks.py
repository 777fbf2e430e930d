"""What each rank runs in test_ranks.py: python -m tests.trainers.ranks MODEL FOLDER [sharded]"""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from rlhf import UserError
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.policy import Policy
from rlhf.engine.sharding import is_sharded
from tests import tiny
from tests.trainers.stages import STAGES, trainer

SHARDED = {"lora": None, "micro_batch_tokens": 50}  # so that the ranks have unlike numbers of passes
VARIANTS = {
    "head": ("ppo", {"critic": "head", "epochs": 1, "minibatches": 1}),
    "mixed": ("ppo", {"critic": "none", "mixed": True, "pretrain_batch_size": 3, "iterations": 2, "guard": None}),
    "recomputed": ("sft", {"activation_checkpointing": True}),
}


@contextmanager
def before_step(number, action):
    """Act on the last rank alone, when the optimiser is about to take that step."""
    take_step = Optimizer.step

    def step(self, *arguments):
        if self.dist.rank == self.dist.world_size - 1 and max(self.steps_taken.values()) == number - 1:
            action(self)
        return take_step(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimizer, "step", step)
        yield


def terminate(optimizer):
    os.kill(os.getpid(), signal.SIGTERM)


def main(start, folder, sharded=False):
    settings, last, take_step = SHARDED if sharded else {}, os.environ["RANK"] == "1", Optimizer.step

    def checked_step(self, *arguments):
        metrics = take_step(self, *arguments)
        assert is_sharded(self.parameters[0]) == bool(sharded)
        sums = self.dist.all_gather([sum(p.double().sum().item() for p in self.parameters if not is_sharded(p))])
        assert sums[0] == sums[1], "the ranks' weights have parted"
        return metrics

    def poison(optimizer):
        gradient = optimizer.parameters[0].grad
        (gradient.to_local() if sharded else gradient).fill_(torch.nan)

    Optimizer.step = checked_step
    for stage in STAGES:
        trainer(stage, start, folder / stage, **settings).train()
        trainer(stage, start, folder / f"from-one-{stage}", **settings).train()
        with before_step(3, terminate), pytest.raises(SystemExit):
            trainer(stage, start, folder / f"to-one-{stage}", save_every=99, **settings).train()
    for name, (stage, own) in VARIANTS.items():
        trainer(stage, start, folder / name, **settings, **own).train()
    for half in ("bf16", "fp16"):
        trainer("ppo", start, folder / half, precision=half, iterations=2, **settings).train()
    with before_step(2, poison):
        trainer("sft", start, folder / "nan", **settings).train()

    def faulty(prompts, replies):
        return [float("nan")] * len(replies) if last else tiny.letters(prompts, replies)

    for name, guard in (("faulty-check", {}), ("faulty-rollout", {"guard": None})):
        with pytest.raises(UserError, match="faulty returned nan"):
            trainer("ppo", start, folder / name, faulty, **settings, **guard).train()

    silent = trainer("ppo", start, folder / "silent", iterations=2, **settings)
    silent.models.policy.stop_ids += range(len(silent.encoder.tokenizer) * last)
    silent.train()

    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    if last:
        Policy.log_probs = exhausted
    if sharded:  # the last rank exits, and the launcher ends the first
        trainer("sft", start, folder / "memory", **settings).train()
    with pytest.raises(UserError, match="micro_batch_tokens"):
        trainer("sft", start, folder / "memory", **settings).train()


if __name__ == "__main__":
    if torch.cuda.device_count() == 1:  # NCCL lets two ranks share a card only if it takes them for two machines
        os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
