# The classic task: continue the openings of film reviews so that a sentiment classifier calls them positive.
# Give it a file of openings, one a line: rlhf run sentiment --ppo.data openings.txt
model: distilbert/distilgpt2
chat: false

ppo:
  rewards:
    - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, logit: true}
  iterations: 30
  max_new_tokens: 24
  kl: {coefficient: 0.2}
  eval_size: 256
