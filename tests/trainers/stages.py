"""A short run of any stage on rows of very uneven length; also a script, to run on several ranks."""

import sys
from pathlib import Path

from rlhf import KL, PPOConfig, PPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from rlhf.engine.optimizer import Optimizer
from tests import tiny

STAGES = ["sft", "reward", "ppo"]


def trainer(stage, model, output, **settings):
    settings = {"precision": "fp32", "learning_rate": 1e-3, "save_every": 2, **settings}
    if stage == "ppo":
        sizes = {"iterations": 5, "prompts_per_iteration": 3, "samples_per_prompt": 2, "max_new_tokens": 12}
        config = PPOConfig(critic_warmup=1, epochs=2, minibatches=3, kl=KL(0.05, 1.0), **sizes | settings)
        return PPOTrainer(model, tiny.questions(40), config, rewards=[tiny.letters], output=output)
    kind, config, rows = {
        "sft": (SFTTrainer, SFTConfig, tiny.questions(40)),
        "reward": (RewardTrainer, RewardConfig, tiny.pairs(40)),
    }[stage]
    rows_trained = len(kind(model, rows).splits.train)
    # The last step has one row, so a second rank has none.
    return kind(model, rows, config(batch_size=8, epochs=32.5 / rows_trained, **settings), output=output)


if __name__ == "__main__":
    start, folder = sys.argv[1], Path(sys.argv[2])
    take_step = Optimizer.step

    def checked_step(self, *arguments):
        figures = take_step(self, *arguments)
        sums = self.machine.gather([sum(parameter.double().sum().item() for parameter in self.parameters)])
        assert sums[0] == sums[1], "the ranks' weights have parted"
        return figures

    Optimizer.step = checked_step
    for name in STAGES:
        trainer(name, start, folder / name).train()

    def poisoned_step(self, *arguments):
        if self.machine.rank == 1 and self.taken["model"] == 1:
            self.parameters[0].grad.fill_(float("nan"))
        return checked_step(self, *arguments)

    Optimizer.step = poisoned_step
    trainer("sft", start, folder / "nan").train()
