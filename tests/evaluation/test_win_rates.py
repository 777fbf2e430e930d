import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from rlhf.evaluation.win_rates import win_rate


def rated(outcomes, gaps, prompts=None):
    ours, theirs = (["x" * int(500 + gap) for gap in each] for each in (gaps, 0 * gaps))
    return win_rate(outcomes, ours, theirs, range(len(gaps)) if prompts is None else prompts)


def biased(seed, skill, size=400):
    """Our replies are longer, and the judge likes length."""
    rng = np.random.default_rng(seed)
    gaps = rng.normal(40, 60, size).round()
    feature = np.tanh(gaps / np.sqrt(np.mean(gaps**2)))
    return (rng.random(size) < expit(skill + 3 * feature)).astype(float), gaps, feature


def test_the_controlled_rate_is_a_logistic_regressions_intercept_and_is_symmetric():
    outcomes, gaps, feature = biased(0, 0.5)
    plain = minimize(lambda w: np.logaddexp(0, (1 - 2 * outcomes) * (w[0] + w[1] * feature)).sum(), [0, 0])
    assert rated(outcomes, gaps).controlled_win_rate == pytest.approx(expit(plain.x[0]), abs=1e-3)
    assert rated(1 - outcomes, -gaps).controlled_win_rate == pytest.approx(1 - expit(plain.x[0]), abs=1e-3)


def test_a_win_by_length_alone_is_50_percent_and_the_interval_covers_that():
    found = [rated(*biased(seed, 0, 150)[:2]) for seed in range(40)]
    assert min(each.win_rate for each in found) > 0.6
    assert sum(each.controlled_low <= 0.5 <= each.controlled_high for each in found) >= 36
    _, gaps, _ = biased(0, 0)
    by_length = rated((np.sign(gaps) + 1) / 2, gaps)
    assert by_length.controlled_low < 0.5 < by_length.controlled_high < 0.7 < by_length.win_rate


def test_edge_cases_of_the_controlled_rate():
    gaps = np.arange(-10.0, 10)
    assert rated([0.5] * 20, gaps).controlled_win_rate == 0.5
    assert rated([1] * 15 + [0] * 5, 0 * gaps).controlled_win_rate == 0.75
    assert rated([1] * 20, gaps + 11).controlled_win_rate is None
    assert rated([1] * 20, gaps).controlled_low < 0.9


def test_copies_of_a_prompts_pairs_do_not_narrow_the_intervals():
    outcomes, gaps, _ = biased(1, 0, 60)
    once, tenfold = rated(outcomes, gaps), rated(outcomes.repeat(10), gaps.repeat(10), np.arange(60).repeat(10))
    assert (tenfold.low, tenfold.controlled_low) == pytest.approx((once.low, once.controlled_low), abs=0.02)
