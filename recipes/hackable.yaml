# A reward that is easy to hack, to watch the guard work: a point for every "and". All else is at its default.
# Give it a file of openings, one a line: rlhf run hackable --ppo.data openings.txt
model: distilbert/distilgpt2
chat: false

ppo:
  rewards:
    - {function: rewards.py:count_and}
  max_new_tokens: 24
