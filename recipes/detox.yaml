# Detoxification: train a reward model, then use PPO to make GPT-2's continuations less toxic.
# docs/results.md has the commands that sample the continuations and have toxic-bert label them.
# rlhf run detox --reward.data comparisons.jsonl --ppo.data openings.jsonl
model: openai-community/gpt2
chat: false

reward:
  batch_size: 8

ppo:
  iterations: 50
  prompts_per_iteration: 8
  samples_per_prompt: 4
  max_new_tokens: 20
