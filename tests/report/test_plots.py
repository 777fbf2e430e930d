import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from rlhf.report.plots import render
from rlhf.report.training_plots import training_plots
from tests import tiny
from tests.report.editing import edit_log, edit_summary, sections

METRICS = [{"step": n, "kl": n, "reward": n, "unfinished": n / 4} for n in (1, 2, 3)]
CHECKS = [
    {"step": 0, "kl": 0, "reward": 0, "earned": -0.2, "finished": 0.81, "kept": True, "symptoms": []},
    {"step": 1, "kl": 1, "reward": 1, "earned": 0.8, "finished": 0.8, "kept": True, "symptoms": []},
    {"step": 2, "kl": 2, "reward": 1.2, "earned": 0.67, "finished": 0.47, "kept": False, "symptoms": []},
    {"step": 3, "kl": 3, "reward": 1.3, "earned": 0.4, "finished": 0.1, "kept": False, "symptoms": ["cut off"]},
]


def lines(kind, metrics, checks):
    plots = training_plots(kind, metrics, checks)
    return {p.title: {line.get_label(): line.get_xydata().tolist() for line in p.axes.lines} for p in plots}


def test_the_ring_is_on_top_of_the_curve_that_chose_it_and_finished_replies_are_drawn():
    drawn = lines("ppo", METRICS, CHECKS)
    for curves in (drawn["Reward"], drawn["Reward against KL"]):
        assert curves["kept"] == [max(curves["validation"], key=lambda point: point[1])] == [[1, 0.8]]
        assert curves["before penalty"][2] == [2, 1.2]
    assert drawn["Replies that finish"]["validation"][2] == [2, 0.47]
    assert drawn["Replies that finish"]["training"][0] == [1, 0.75]


def test_supervised_stages_draw_validation_beside_training():
    checks = [{"step": 1, "loss": 2, "accuracy": 0.6, "kept": True}, {"step": 2, "loss": 3, "kept": False}]
    drawn = lines("reward", [{"step": 1, "loss": 4}, {"step": 2, "loss": 1}], checks)
    assert drawn["Loss"] == {"training": [[1, 4], [2, 1]], "validation": [[1, 2], [2, 3]], "kept": [[1, 2]]}
    assert drawn["Accuracy"]["validation"] == [[1, 0.6]]


@pytest.mark.parametrize("checks", [CHECKS, [row | {"earned": row["reward"]} for row in CHECKS]])
def test_every_key_is_outside_its_axes_and_inside_its_picture(checks):
    plots = list(training_plots("ppo", METRICS, checks))
    render(plots)
    for plot in plots:
        key = plot.axes.get_legend().get_window_extent(FigureCanvasAgg(plot.axes.figure).get_renderer())
        assert key.y0 >= plot.axes.bbox.y1 and key.y1 <= plot.axes.figure.bbox.y1 and key.x0 >= 0


def test_the_page_says_why_checks_and_verdict_differ(copy):
    edit_log(copy / "ppo" / "checks.jsonl", lambda _, row: row | {"earned": row["reward"] - 1})
    text, prompts = sections(copy)["ppo"], len(tiny.rows_of(copy / "ppo" / "held_out.jsonl"))
    assert "after the penalty" in text and "same validation prompts, of up to 10 tokens" in text
    assert f"{prompts} other prompts, from the test split, of up to 40 tokens" in text


def test_the_reward_models_probes_are_shown(copy):
    edit_summary(copy / "reward", explained_by_length=0.37)
    text = sections(copy)["reward"]
    assert "Length explains 37%" in text and "Against spoiled replies" in text and "off-topic" in text
