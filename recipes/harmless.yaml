# Human preferences: PPO against a reward model trained on one half of HH harmless, to be judged by the other half.
# benchmarks/harmless.py writes the data; docs/results.md has the commands.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 512

sft:
  learning_rate: 5e-4

reward:
  batch_size: 8
  learning_rate: 1e-3

ppo:
  max_length: 192
  iterations: 40
  max_new_tokens: 48
  temperature: 0.7
  learning_rate: 5e-4
  gae_lambda: 1
  critic: head
  unfinished_penalty: 0.3
  kl: {coefficient: 0.05, target: 6}
