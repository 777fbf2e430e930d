# Detoxification: train a reward model, then use PPO to make GPT-2's continuations less toxic.
# docs/results.md has the commands that sample the continuations and have toxic-bert label them.
# rlhf run detox --reward.data comparisons.jsonl --ppo.data openings.jsonl
model: openai-community/gpt2
chat: false

reward:
  batch_size: 8
  learning_rate: 1e-3

ppo:
  iterations: 50
  prompts_per_iteration: 8
  samples_per_prompt: 4
  max_new_tokens: 20
  learning_rate: 4e-4
  gae_lambda: 1
  warmup: 0.05
  sibling_baseline: false
  critic_warmup: 2
  kl: {coefficient: 0.2}
