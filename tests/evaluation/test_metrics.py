import numpy as np
import pytest

from rlhf.data.records import Reply
from rlhf.evaluation.metrics import add_text_metrics, columns_of, means_of, repetition
from rlhf.rollout.episode import Episode


def episode(text, *ids):
    tokens = {"ids": np.array([0, *ids]), "loss_mask": np.arange(len(ids) + 1) > 0}
    return Episode(
        "", Reply(text, ids=ids), **tokens, sampler_log_probs=np.zeros(len(ids)), group=0, metrics={"loss": 3}
    )


def test_text_metrics_by_hand():
    assert (repetition([1, 2, 1, 2, 1, 2]), repetition([1, 2, 3, 4]), repetition([7])) == (0.5, 0, 0)
    episodes = [episode("a", 1, 2, 3), episode("b", 1, 2), episode(" ", 9)]
    # Six bigrams, counting each start: (start, 1) and (1, 2) twice, then (2, 3) and (start, 9).
    expected = {"length": 2, "repetition": 0, "diversity": 4 / 6, "empty": 1 / 3, "perplexity": np.exp(9 / 6)}
    assert means_of(columns_of(add_text_metrics(episodes))) == pytest.approx(expected | {"finished": 1})
