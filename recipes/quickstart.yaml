# Teach a small model to answer help-desk questions helpfully. No GPU is needed.
# Paths are relative to this file. Override any key as in `--ppo.iterations 5`; `rlhf run --help` lists them all.
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub name or a folder
# output: runs/quickstart
# system: You answer for a help desk. # optional; the same in every stage
seed: 0
lora: {rank: 16} # null trains all weights

# 1. Imitate answers. These are of mixed quality, so the tuned model is helpful only some of the time.
sft:
  data: ../data/helpdesk/answers.jsonl # or a CSV or xlsx file with question and answer columns
  epochs: 1
  learning_rate: 1e-4

# 2. Learn from comparisons which answers people prefer.
reward:
  data: ../data/helpdesk/comparisons.jsonl # or any file that `rlhf import` reads
  epochs: 0.6 # these comparisons are easy; give your own a whole epoch
  batch_size: 8

# 3. Move the tuned model towards those answers, on the earlier stages' questions.
ppo:
  eval_data: ../data/helpdesk/questions.jsonl # optional; by default a tenth of the prompts are held out
  iterations: 24 # few, to be quick; the default is 100
  prompts_per_iteration: 8
  samples_per_prompt: 4
  max_new_tokens: 56
  unfinished_penalty: 2.5 # this reward model likes long replies, even those that are cut off
  temperature: 0.5 # a model this small rambles at 1
  critic: head # or separate, the textbook critic, which takes longer
  guard: {replies: 32} # checks for reward hacking, and keeps the best healthy checkpoint
  kl: {coefficient: 0.1} # higher keeps the policy nearer to the tuned model

# Uncomment this to also train DPO on the same comparisons, and rank all the methods in the report.
# dpo: {max_new_tokens: 56, temperature: 0.5}
