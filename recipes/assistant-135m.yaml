# SFT, a reward model and PPO on public data, small enough for a CPU. See docs/results.md.
model: HuggingFaceTB/SmolLM2-135M
split: {validation: 0.1, test: 0.2} # a large test split narrows the confidence intervals

sft:
  data: databricks/databricks-dolly-15k
  epochs: 0.5

reward:
  data: {path: Anthropic/hh-rlhf, data_dir: harmless-base, split: test}
  batch_size: 8

ppo:
  data: {path: Anthropic/hh-rlhf, data_dir: harmless-base, split: test}
  max_length: 256
  iterations: 24
  max_new_tokens: 48
