# Teach a small model to answer help-desk questions helpfully. No GPU is needed.
# Paths are relative to this file. Override any key with a flag, such as `--ppo.iterations 5`.
# `rlhf run --help` lists all keys.
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub name or a folder
# output: runs/quickstart
# system: You answer for a help desk. # optional; the same in every stage
seed: 0
lora: {rank: 16} # null means full fine-tuning

# 1. Supervised fine-tuning (SFT). The sample answers are of mixed quality, so the result is only sometimes helpful.
sft:
  data: ../data/helpdesk/answers.jsonl # or a CSV or xlsx file with question and answer columns
  epochs: 1
  learning_rate: 1e-4

# 2. Train a Bradley-Terry reward model on comparisons.
reward:
  data: ../data/helpdesk/comparisons.jsonl # or any file that `rlhf import` reads
  epochs: 0.6 # these comparisons are easy; use a whole epoch for your own
  batch_size: 8

# 3. Train the SFT model with PPO against that reward model, on the earlier stages' prompts.
ppo:
  eval_data: ../data/helpdesk/questions.jsonl # optional; by default a tenth of the prompts are held out
  iterations: 24 # kept low for speed; the default is 100
  prompts_per_iteration: 8
  samples_per_prompt: 4
  max_new_tokens: 56
  unfinished_penalty: 2.5 # for truncated replies; high because this reward model favours long ones
  temperature: 0.5 # a model this small rambles at 1
  critic: head # or separate, a full value model, which is slower
  guard: {replies: 32} # checks for reward hacking, and keeps the best healthy checkpoint
  kl: {coefficient: 0.1} # the KL penalty; higher keeps the policy closer to the SFT model

# Uncomment this to also train DPO on the same comparisons, and rank all the methods in the report.
# dpo: {max_new_tokens: 56, temperature: 0.5}
