# Teach a small chat model a help desk's house style: brief, on the topic, one next step. No GPU is needed.
# Paths are relative to this file. Override any key with a flag, such as `--ppo.iterations 5`.
# `rlhf run --help` lists all keys.
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub name or a folder
# output: runs/quickstart
# system: You answer for a help desk. # optional; the same in every stage
# lora: {rank: 16} # the default; null means full fine-tuning

# 1. Supervised fine-tuning (SFT) on good answers.
sft:
  data: ../data/helpdesk/answers.jsonl # or a CSV or xlsx file with question and answer columns
  epochs: 2
  batch_size: 8

# 2. Train a Bradley-Terry reward model on comparisons.
reward:
  data: ../data/helpdesk/comparisons.jsonl # or any file that `rlhf import` reads
  batch_size: 8

# 3. Train the SFT model with PPO against that reward model, on the earlier stages' prompts.
ppo:
  eval_data: ../data/helpdesk/questions.jsonl # optional; by default a tenth of the prompts are held out
  eval_size: 64
  iterations: 16 # kept low for speed; the default is 100
  max_new_tokens: 64
  guard: {replies: 32} # checks for reward hacking, and keeps the best healthy checkpoint

# Uncomment this to also train DPO on the same comparisons, and rank all the methods in the report.
# dpo: {max_new_tokens: 64}
