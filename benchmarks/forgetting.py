"""Perplexity on text that no run has seen, under a model and then under each policy that was trained from it.

python benchmarks/forgetting.py TEXTS MODEL POLICY ...
"""

import sys

from rlhf.data.encoding import Passage
from rlhf.data.read import read_prompts
from rlhf.evaluation.config import ReplyConfig
from rlhf.evaluation.lineup import Lineup
from rlhf.evaluation.traits import perplexity

TEXTS = 600

path, *models = sys.argv[1:]
lineup = Lineup(models, ReplyConfig(), chat=False)
encoder = lineup.encoders[0]
texts = list(read_prompts(path, chat=False))[:TEXTS]
passages = [Passage.of_reply(encoder.prompt_ids(""), encoder.tokens(text)) for text in texts]
for number, name in enumerate(lineup.names):
    loss = -sum(lineup.load(number, chat=False).likelihoods_of(passages)) / sum(len(each.read) for each in passages)
    print(f"{name}: {perplexity(loss):.1f}")
