"""Train a reward model on comparisons, starting from the SFT model.

accelerate launch recipes/reward.py MODEL COMPARISONS OUTPUT
"""

import sys

from rlhf import RewardConfig, RewardTrainer

model, data, output = sys.argv[1:]
RewardTrainer(model, data, RewardConfig(epochs=1, batch_size=16), output=output).train()
