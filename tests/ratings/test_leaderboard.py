import math

import evalica
import numpy as np
import pytest
from scipy import stats

from rlhf.data.records import Comparison, Reply
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.ratings.leaderboard import RatingConfig, rate
from rlhf.ratings.votes import LOSS, MAX_MODELS, TIE, WIN, Vote, votes_in

QUICK = RatingConfig(resamples=40)


def points(board):
    return {rating.name: rating.rating for rating in board.ratings}


def lead(odds):
    return 400 * math.log10(odds)


def tournament(models=7, count=600):
    rng = np.random.default_rng(0)
    strength = rng.normal(size=models)
    for _ in range(count):
        first, second = rng.choice(models, 2, replace=False)
        margin = strength[first] - strength[second] + rng.logistic()
        yield Vote(f"m{first}", f"m{second}", TIE if abs(margin) < 0.4 else float(margin > 0), int(rng.integers(30)))


def for_evalica(votes):
    winners = {WIN: evalica.Winner.X, LOSS: evalica.Winner.Y, TIE: evalica.Winner.Draw}
    return [v.first for v in votes], [v.second for v in votes], [winners[v.score] for v in votes]


def test_a_tie_is_half_a_win_each():
    board = rate([Vote("a", "b", WIN), Vote("b", "a", LOSS), Vote("a", "b", TIE), Vote("a", "b", TIE)], QUICK)
    assert points(board) == pytest.approx({"a": 1000 + lead(3) / 2, "b": 1000 - lead(3) / 2})
    assert [(rating.name, rating.votes) for rating in board.ratings] == [("a", 4), ("b", 4)]


def test_bradley_terry_matches_evalica():
    votes = list(tournament())
    expected = 400 * np.log10(evalica.bradley_terry(*for_evalica(votes), tolerance=1e-12, limit=1000).scores)
    assert points(rate(votes, QUICK)) == pytest.approx(dict(expected - expected.mean() + 1000), abs=1e-6)


def test_elo_matches_evalica():
    votes = list(tournament())
    expected = evalica.elo(*for_evalica(votes), k=4).scores
    assert points(rate(votes, RatingConfig("elo"))) == pytest.approx(dict(expected), abs=1e-6)


def test_elo_by_hand():
    board = rate([Vote("a", "b", WIN), Vote("a", "b", TIE)], RatingConfig("elo", k=32))
    second_step = 32 * (0.5 - 1 / (1 + 10 ** (-32 / 400)))
    assert points(board) == pytest.approx({"a": 1016 + second_step, "b": 984 - second_step})


def test_a_weight_counts_as_that_many_votes():
    board = rate([Vote("a", "b", WIN, weight=9), Vote("a", "b", LOSS)], QUICK)
    assert points(board)["a"] - points(board)["b"] == pytest.approx(lead(9))


@pytest.mark.parametrize(("wins", "losses"), [(30, 12), (3, 0)])
def test_two_models_get_jeffreys_interval(wins, losses):
    board = rate([Vote("a", "b", WIN)] * wins + [Vote("a", "b", LOSS)] * losses, RatingConfig(resamples=2000))
    best = board.ratings[0]
    chances = [1 / (1 + 10 ** (-2 * (end - 1000) / 400)) for end in (best.low, best.high)]
    assert stats.beta(wins + 0.5, losses + 0.5).cdf(chances) == pytest.approx([0.025, 0.975], abs=0.01)


@pytest.mark.parametrize("config", [RatingConfig(resamples=400), RatingConfig("elo", k=0.1)])
def test_repeats_on_one_prompt_are_not_new_evidence(config):
    def width(prompt_of):
        votes = [Vote("a", "b", float(p % 2), prompt_of(p, repeat)) for repeat in range(16) for p in range(40)]
        best = rate(votes, config).ratings[0]
        return best.high - best.low

    assert width(lambda p, repeat: p) / width(lambda p, repeat: (p, repeat)) == pytest.approx(4, rel=0.2)


def test_an_unbeaten_model_gets_one_added_tie_and_leaves_the_rest_alone():
    board = rate([Vote("top", "b", WIN)] * 5 + [Vote("b", "c", WIN)] * 3 + [Vote("b", "c", LOSS)], QUICK)
    rated = points(board)
    assert rated["top"] - rated["b"] == pytest.approx(lead(5.5 / 0.5))
    assert rated["b"] - rated["c"] == pytest.approx(lead(3))
    assert "Never lost to the rest: top. Never beat the rest: b, c." in board.notes[0]


def test_a_long_chain_of_lopsided_results_stays_finite_and_in_order():
    votes = [Vote(f"m{i:02}", f"m{i + 1:02}", WIN, weight=10.0 ** (i % 5)) for i in range(30)]
    board = rate(votes, QUICK)
    assert np.isfinite(board.resampled).all()
    assert [rating.name for rating in board.ratings] == [f"m{i:02}" for i in range(31)]


@pytest.mark.parametrize("method", ["bt", "elo"])
def test_groups_that_never_met_are_not_put_on_one_scale(method):
    votes = [Vote("x", "y", WIN, "p"), Vote("a", "b", WIN, "q"), Vote("c", "b", LOSS, "r")]
    with pytest.raises(UserError, match=r"2 groups that never met.*\n  a, b, c\n  x, y\n.*--largest-group"):
        rate(votes, RatingConfig(method))
    board = rate(votes, RatingConfig(method, resamples=40, largest_group=True))
    assert list(points(board)) == ["a", "b", "c"]
    assert (board.votes, board.prompts) == (2, 2)
    assert "x, y" in board.notes[0]


def test_the_seed_moves_only_the_intervals():
    votes = list(tournament(count=100))
    first, again, other = (rate(votes, RatingConfig(resamples=40, seed=seed)) for seed in (1, 1, 2))
    assert first.ratings == again.ratings != other.ratings
    assert points(first) == points(other)


def test_names_that_differ_only_in_spelling_are_pointed_out():
    board = rate([Vote("GPT 2", "b", WIN), Vote("gpt2", "b", LOSS)], QUICK)
    assert any("'GPT 2' and 'gpt2'" in note for note in board.notes)


@pytest.mark.parametrize(
    ("votes", "message"),
    [
        ([], "nothing to rate"),
        ([Vote("a", "a", WIN)], "nothing to rate"),
        ([Vote("a", "b", math.nan)], "score is from 0 to 1"),
        ([Vote("a", "b", WIN, weight=-1)], "weight is 0 or more"),
        ([Vote("a", str(n), WIN) for n in range(MAX_MODELS)], f"more than {MAX_MODELS} models"),
    ],
)
def test_votes_that_cannot_be_rated(votes, message):
    with pytest.raises(UserError, match=message):
        rate(votes)


def test_a_ranking_is_a_vote_for_each_two_models():
    tally = Tally()
    comparisons = [
        Comparison("p", (Reply("1", "a"), Reply("2", "b"), Reply("3", "c"), Reply("4")), (2, 1, 2, 1), weight=2),
        Comparison("p", (Reply("1", "a"), Reply("2", "a")), (1, 2)),
        Comparison("p", (Reply("1"), Reply("2")), (1, 2)),
    ]
    votes = list(votes_in(comparisons, tally))
    assert [vote[:3] for vote in votes] == [("a", "b", LOSS), ("a", "c", TIE), ("b", "c", WIN)]
    assert {vote.weight for vote in votes} == {2}
    assert tally.dropped == {"a model against itself": 1, "no model names": 1}
