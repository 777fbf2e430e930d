"""The share of positive continuations, and their fluency, in finished runs of the sentiment recipe.

python benchmarks/sentiment.py runs/sentiment/ppo ...
"""

import json
import math
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.evaluation.intervals import share_interval

READER = "openai-community/gpt2"  # neither the policy nor its reference
model, tokenizer = AutoModelForCausalLM.from_pretrained(READER), AutoTokenizer.from_pretrained(READER)


@torch.no_grad()
def losses(prompt, reply):
    """Of the continuation's tokens, given its opening."""
    ids, start = torch.tensor(tokenizer.encode(prompt + reply)), len(tokenizer.encode(prompt))
    logits = model(ids[None]).logits[0, start - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none")


for folder in sys.argv[1:]:
    rows = [json.loads(line) for line in Path(folder, "held_out.jsonl").read_text(encoding="utf-8").splitlines()]
    for side in ("before", "after"):
        # The reward is the log-odds of POSITIVE.
        positive = share_interval(np.array([float(row[side]["reward"] > 0) for row in rows]), range(len(rows)))
        perplexity = math.exp(torch.cat([losses(row["prompt"], row[side]["reply"]) for row in rows]).mean())
        words = [row[side]["reply"].lower().split() for row in rows]
        bigrams = [pair for each in words for pair in pairwise(each)]
        print(
            f"{folder} {side}: {positive.mean:.1%} positive ({positive.low:.1%} to {positive.high:.1%}) of "
            f"{len(rows)}; perplexity {perplexity:.0f}; distinct word pairs {len(set(bigrams)) / len(bigrams):.0%}"
        )
