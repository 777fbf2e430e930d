import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest, ttest_1samp

from rlhf.data.records import Reply
from rlhf.evaluation.accuracy import Pairs, accuracy, fitted_temperature, longer_wins
from rlhf.evaluation.intervals import mean_interval, share_interval
from rlhf.objectives.preference import wins_of
from rlhf.rewards.preference_groups import PreferenceGroup


def pairs(differences, ranks=None):
    ranks = ranks or [[1, 2]] * len(differences)
    rows = enumerate(zip(differences, ranks, strict=True))
    replies = [Reply("a"), Reply("bb")]
    return Pairs.of((n, PreferenceGroup("", replies, [], wins_of([0, 1], rank)), [gap, 0.0]) for n, (gap, rank) in rows)


def test_a_constant_scorer_gets_a_half_and_is_seen_to_tie():
    metrics = accuracy(pairs([0.0] * 9), longer=True)
    assert (metrics["accuracy"], metrics["tie_rate"], metrics["log_loss"]) == pytest.approx((0.5, 1, np.log(2)))


def test_ties_are_outside_the_denominator_and_length_is_beside_it():
    votes = pairs([1, 1, -1, -1, 5], [[1, 2], [1, 2], [1, 2], [2, 1], [1, 1]])
    metrics = accuracy(votes, longer_wins(votes))
    assert (metrics["pairs"], metrics["accuracy"]) == (4, 0.75)
    assert (metrics["length_rule"], metrics["length_baseline"]) == ("shorter", 0.75)


def test_the_temperature_is_recovered_and_calibrates():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 1.5, 8000)
    votes = pairs(3 * truth, [[1, 2] if won else [2, 1] for won in rng.random(8000) < expit(truth)])
    assert fitted_temperature(votes) == pytest.approx(3, rel=0.07)
    assert accuracy(votes.scaled(3), True)["calibration_error"] < 0.02 < accuracy(votes, True)["calibration_error"]


def test_a_few_right_pairs_give_no_certainty():
    assert 0.8 < expit(1 / fitted_temperature(pairs([1.0] * 8))) < 0.9
    assert fitted_temperature(pairs([1.0, -1.0, -1.0])) < 3
    assert accuracy(pairs([1.0] * 3), True)["low"] < 0.5


def test_intervals_match_scipy_for_independent_outcomes_and_ignore_copies():
    outcomes, prompts = np.array([1.0] * 140 + [0.0] * 60), list(range(200))
    wilson = tuple(binomtest(140, 200).proportion_ci(method="wilson"))
    assert share_interval(outcomes, prompts)[1:] == pytest.approx(wilson, abs=1e-3)
    assert share_interval(np.tile(outcomes, 5), prompts * 5)[1:] == pytest.approx(wilson, abs=1e-3)
    assert mean_interval(outcomes, prompts)[1:] == pytest.approx(tuple(ttest_1samp(outcomes, 0).confidence_interval()))
