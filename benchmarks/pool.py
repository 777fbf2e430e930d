"""Each two models, over several seeds' files from `rlhf compare --output`, in the same order of models.

python benchmarks/pool.py VERDICTS ...
"""

import sys
from collections import defaultdict

import numpy as np

from rlhf.data.read import read_comparisons
from rlhf.data.splits import prefix_keys
from rlhf.evaluation.intervals import credit, mean_interval, share_interval

scores, names = (
    defaultdict(list),
    [],
)  # for each two positions in the list of models: their scores, and the prompt's key
for path in sys.argv[1:]:
    votes = list(read_comparisons(path, keep_all=True))
    names = list(dict.fromkeys(reply.model for vote in votes for reply in vote.replies))
    for vote in votes:
        positions = tuple(names.index(reply.model) for reply in vote.replies)
        scores[positions].append((*vote.meta["scores"], prefix_keys(vote.prompt)[0]))
for (first, second), rows in scores.items():
    theirs, ours, keys = zip(*rows, strict=True)
    gains = np.subtract(ours, theirs)
    print(
        f"{names[second]} against {names[first]}: {np.mean(theirs):.3f} to {np.mean(ours):.3f},",
        "a gain of {:.3f} ({:.3f} to {:.3f});".format(*mean_interval(gains, keys)),
        "wins {:.1%} ({:.1%} to {:.1%})".format(*share_interval(credit(gains), keys)),
    )
