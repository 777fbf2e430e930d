from rlhf.ratings.leaderboard import RatingConfig, rate
from rlhf.ratings.plot import draw, save_plot
from rlhf.ratings.votes import WIN, Vote


def test_the_best_model_is_on_top_with_its_interval():
    board = rate([Vote("worse", "better", 0.25)] * 8, RatingConfig(resamples=40))
    axes = draw(board).axes[0]
    assert axes.yaxis_inverted()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["better", "worse"]
    best = board.ratings[0]
    assert axes.collections[0].get_segments()[0].tolist() == [[best.low, 0], [best.high, 0]]


def test_names_stay_text(tmp_path):
    board = rate([Vote(r"$\nonsense$", "--><script>\x1b", WIN)], RatingConfig(resamples=40))
    save_plot(board, tmp_path / "board.svg")
    picture = (tmp_path / "board.svg").read_text()
    assert r"$\nonsense$" in picture
    assert "<script>" not in picture
    assert "\x1b" not in picture
