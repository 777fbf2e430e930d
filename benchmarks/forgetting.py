"""Perplexity on text that no run has seen, under a model and then under each policy that was trained from it.

python benchmarks/forgetting.py TEXTS MODEL POLICY ...
"""

import sys

from rlhf.data.encoding import TokenSequence
from rlhf.data.read import read_prompts
from rlhf.evaluation.metrics import perplexity
from rlhf.rollout.config import ReplyConfig
from rlhf.rollout.policies import PolicySet

TEXTS = 600

path, *models = sys.argv[1:]
policies = PolicySet(models, ReplyConfig(), chat=False)
encoder = policies.encoders[0]
texts = list(read_prompts(path, chat=False))[:TEXTS]
sequences = [TokenSequence.of_completion(encoder.prompt_ids(""), encoder.tokens(text)) for text in texts]
tokens = sum(len(each.output_positions) for each in sequences)
for number, name in enumerate(policies.names):
    loss = -sum(policies.load(number, chat=False).policy.sequence_log_probs_of(sequences)) / tokens
    print(f"{name}: {perplexity(loss):.1f}")
