# The classic task: continue the openings of film reviews so that a sentiment classifier calls them positive.
# Give it a file with one prompt per line: rlhf run sentiment --ppo.data openings.txt
model: distilbert/distilgpt2
chat: false

ppo:
  rewards:
    - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, logit: true}
  iterations: 60
  prompts_per_iteration: 8
  samples_per_prompt: 4
  max_new_tokens: 24
  learning_rate: 1e-3
  gae_lambda: 1
  kl: {coefficient: 0.2}
  warmup: 0.05
  sibling_baseline: false
  critic_warmup: 2
  eval_size: 256
