"""Train the SFT model on comparisons with DPO.

accelerate launch recipes/dpo.py MODEL COMPARISONS OUTPUT
"""

import sys

from rlhf import DPOConfig, DPOTrainer

model, comparisons, output = sys.argv[1:]
DPOTrainer(model, comparisons, DPOConfig(beta=0.1, epochs=1, max_new_tokens=64), output=output).train()
