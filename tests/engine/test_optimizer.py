from types import SimpleNamespace

import pytest
import torch

from rlhf.config import StageConfig
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.optimizer import MAX_SKIPPED, Optimizer, ParameterGroup, schedule_factor
from rlhf.errors import UserError
from rlhf.trainers.loop import shuffled


def step(optimizer, gradient):
    optimizer.parameters[0].grad = torch.tensor(gradient)
    return optimizer.step()


def make(**settings):
    return Optimizer(
        DistributedContext(),
        StageConfig(**settings),
        {
            "model": ParameterGroup(
                SimpleNamespace(named_parameters={"weight": torch.nn.Parameter(torch.ones(2))}, loss_scale=None),
                0.1,
                99,
            )
        },
    )


def test_a_non_finite_step_leaves_weights_and_moments_and_a_streak_stops_the_run():
    optimizer = make()
    step(optimizer, [1.0, 2.0])
    before = {key: value.clone() for key, value in optimizer.state().items() if key != "counts"}
    for _ in range(MAX_SKIPPED - 1):
        assert step(optimizer, [1.0, torch.nan])["skipped"]
    torch.testing.assert_close({key: optimizer.state()[key] for key in before}, before, atol=0, rtol=0)
    with pytest.raises(UserError, match="non-finite"):
        step(optimizer, [torch.inf, 0.0])


def test_gradients_are_clipped_before_they_are_applied():
    optimizer = make(max_grad_norm=0.5)
    assert step(optimizer, [3.0, 4.0])["grad_norm"] == pytest.approx(5)
    assert optimizer.state()["model.weight.exp_avg"].tolist() == pytest.approx([0.03, 0.04], rel=1e-4)


@pytest.mark.parametrize(
    ("schedule", "rest"), [("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25]), ("constant", [1, 1, 1])]
)
def test_schedules(schedule, rest):
    config = StageConfig(schedule=schedule, warmup=0.25)
    assert [schedule_factor(at, 4, config) for at in range(4)] == pytest.approx([0.5, *rest])


def test_the_data_order_is_whole_epochs_from_any_starting_point():
    stream = shuffled(7, 0, 0, 21)
    assert [sorted(stream[at : at + 7]) for at in (0, 7, 14)] == [list(range(7))] * 3
    assert stream[:7] != stream[7:14]
    assert shuffled(7, 0, 5, 11) == stream[5:16] != shuffled(7, 1, 5, 11)
