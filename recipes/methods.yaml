# Compare best-of-n, DPO and PPO in one report, on the same task and data as detox.yaml.
# rlhf run methods --reward.data comparisons.jsonl --ppo.data openings.jsonl --compare.judge JUDGE
model: openai-community/gpt2
chat: false

reward:
  batch_size: 8

dpo: # uses the reward stage's comparisons
  epochs: 0.5
  batch_size: 8
  max_new_tokens: 20

ppo: # add --ppo.critic none for RLOO, and then --ppo.estimator grpo for GRPO
  iterations: 30
  max_new_tokens: 20

compare:
  best_of: 4
  limit: 400
