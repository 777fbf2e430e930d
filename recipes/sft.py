"""Fine-tune a model on questions and answers.

accelerate launch recipes/sft.py MODEL DATA OUTPUT
"""

import sys

from rlhf import SFTConfig, SFTTrainer

model, data, output = sys.argv[1:]
SFTTrainer(model, data, SFTConfig(epochs=1, batch_size=16), output=output).train()
