"""Train the SFT model with PPO, against a reward model plus a custom reward function.

accelerate launch recipes/ppo.py MODEL REWARD_MODEL PROMPTS OUTPUT ITERATIONS
"""

import sys

from rlhf import PPOConfig, PPOTrainer


def brevity(prompts, replies):
    return [-len(reply.split()) / 100 for reply in replies]


model, reward_model, prompts, output, iterations = sys.argv[1:]
config = PPOConfig(iterations=int(iterations), prompts_per_iteration=8, samples_per_prompt=4, max_new_tokens=64)
PPOTrainer(model, prompts, config, rewards=[reward_model, (brevity, 0.1)], output=output).train()
