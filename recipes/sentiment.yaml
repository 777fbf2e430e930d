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
  eval_size: 256
