# Train an 8B base model as an assistant on one GPU of 40 GB or more: SFT on Dolly, then RLHF on HH's human preferences.
# These settings are a starting point: this recipe has not been run on a GPU.
model: meta-llama/Llama-3.1-8B # gated: accept its licence on the Hub and run `hf auth login`
max_length: 1024
activation_checkpointing: true
split: {validation: 0.02, test: 0.02}

sft:
  data: databricks/databricks-dolly-15k
  epochs: 2
  batch_size: 32
  learning_rate: 1e-4

reward:
  data: Anthropic/hh-rlhf # the helpful and the harmless pairs
  batch_size: 64
  learning_rate: 1e-4

ppo:
  iterations: 400
  prompts_per_iteration: 16
  samples_per_prompt: 4
  max_new_tokens: 256
  eval_size: 512
