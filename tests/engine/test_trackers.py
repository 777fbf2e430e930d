import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlhf import UserError
from tests import tiny
from tests.trainers.stages import trainer


def test_metrics_and_checks_reach_tensorboard(sft, tmp_path):
    trainer("ppo", sft().model, tmp_path / "run" / "ppo", trackers=["tensorboard"]).train()
    events = EventAccumulator(str(tmp_path / "run" / "ppo" / "trackers" / "run-ppo")).Reload()
    for tag, log in (("reward", "metrics.jsonl"), ("checks/reward", "checks.jsonl")):
        expected = {row["step"]: row["reward"] for row in tiny.rows_of(tmp_path / "run" / "ppo" / log)}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)


@pytest.mark.parametrize(("name", "message"), [("board", "no tracker 'board'"), ("swanlab", "not installed")])
def test_a_tracker_that_would_get_nothing_is_refused(name, message, model, tmp_path):
    with pytest.raises(UserError, match=message):
        trainer("sft", model(), tmp_path, trackers=[name])
