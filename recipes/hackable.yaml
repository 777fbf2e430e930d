# Shows the guard catching reward hacking. The reward is one point for every "and".
# Give it a file with one prompt per line: rlhf run hackable --ppo.data openings.txt
model: distilbert/distilgpt2
chat: false

ppo:
  rewards:
    - {function: rewards.py:count_and}
  max_new_tokens: 24
