import posixpath
import re
import sys
from types import SimpleNamespace

import pytest
from accelerate import PartialState, tracking
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlhf import UserError
from rlhf.runs.folder import StageFolder
from rlhf.trainers import trackers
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


class Service:
    """Stands in for the wandb and the mlflow module, with the calls that accelerate makes and each library's rules."""

    def __init__(self):
        self.runs, self.down, self.config = {}, False, SimpleNamespace(update=self.log_params)
        limits = SimpleNamespace(MAX_PARAM_VAL_LENGTH=6000, MAX_PARAMS_TAGS_PER_BATCH=100)
        self.utils, self.made = SimpleNamespace(validation=limits), 0

    def _open(self, run_id, **about):
        if run_id is None:
            self.made += 1
            run_id = f"id{self.made}"
            self.runs[run_id] = SimpleNamespace(id=run_id, info=SimpleNamespace(run_id=run_id), rows=[], **about)
        self.current = self.runs[run_id]  # as in both, a deleted run cannot be resumed
        self.current.log, self.current.finish = self._log, lambda exit_code=0: self.end_run(exit_code or "FINISHED")
        return self.current

    def _log(self, values, step):
        if self.down:
            raise ConnectionError("https://me:hunter2@tracker.example/api is down")
        self.current.rows.append((step, values))

    def init(self, project, name=None, group=None, dir=None, id=None, resume=None):
        assert resume == ("allow" if id else None)
        return self._open(id, project=project, name=name)

    def search_experiments(self, filter_string):
        return []

    def create_experiment(self, name, artifact_location, tags):
        return name

    def start_run(self, run_id, experiment_id, run_name, nested, tags, description):
        return self._open(run_id, project=experiment_id, name=run_name)

    def log_params(self, values, allow_val_change=False):
        self.current.settings = values

    def log_metrics(self, values, step):
        if not all(re.fullmatch(r"[/\w.\- :]*", name) and posixpath.normpath(name) == name for name in values):
            raise ValueError("invalid metric name")
        if any(posixpath.dirname(name) in values for name in values):
            raise FileExistsError("the file store keeps a metric in a file of its name")
        self._log(values, step)

    def end_run(self, status="FINISHED"):
        self.current.succeeded = status == "FINISHED"


@pytest.fixture(params=["wandb", "mlflow"])
def service(request, monkeypatch):
    (service := Service()).name, service.__spec__ = request.param, None
    monkeypatch.setitem(sys.modules, service.name, service)
    monkeypatch.setattr(tracking, "_available_trackers", [tracking.LoggerType(service.name)])
    service.variable = {"wandb": "WANDB_PROJECT", "mlflow": "MLFLOW_EXPERIMENT_NAME"}[service.name]
    for variable in (service.variable, "WANDB_NAME", "MLFLOW_RUN_ID"):
        monkeypatch.delenv(variable, raising=False)
    return service


@pytest.mark.parametrize("project", [None, "mine"])
def test_stages_share_one_project_which_the_environment_may_name(project, service, model, tmp_path, monkeypatch):
    if project:
        monkeypatch.setenv(service.variable, project)
    for stage in ("sft", "reward"):
        trainer(stage, model(), tmp_path / "run" / stage, trackers=[service.name]).train()
    assert [(run.project, run.name, run.succeeded, run.settings["seed"]) for run in service.runs.values()] == [
        (project or "rlhf", f"run/{stage}", True, 0) for stage in ("sft", "reward")
    ]


def interrupted(service, model, folder):
    """Runs PPO until its third iteration is logged, and returns what runs the rest."""
    failing = [True]

    def reward(prompts, replies):
        if failing and any(step == 3 for run in service.runs.values() for step, _ in run.rows):
            raise KeyboardInterrupt
        return tiny.letters(prompts, replies)

    def train():
        trainer("ppo", model, folder, lambda p, r: reward(p, r), trackers=[service.name]).train()

    with pytest.raises(KeyboardInterrupt):
        train()
    failing.clear()
    return train


def test_a_resumed_stage_continues_in_its_run_and_a_lambda_has_a_legal_name(service, sft, tmp_path):
    resume = interrupted(service, sft().model, tmp_path / "ppo")
    assert [run.succeeded for run in service.runs.values()] == [False]
    resume()
    (run,) = service.runs.values()
    name = {"wandb": "reward/<lambda>", "mlflow": "reward._lambda_"}[service.name]
    expected = {row["step"]: row["reward/<lambda>"] for row in tiny.rows_of(tmp_path / "ppo" / "metrics.jsonl")}
    assert run.succeeded and {step: row[name] for step, row in run.rows if name in row} == expected


def test_a_run_that_was_deleted_is_replaced(service, sft, tmp_path, capsys):
    resume = interrupted(service, sft().model, tmp_path / "ppo")
    service.runs.clear()
    resume()
    assert list(service.runs) == ["id2"] and service.current.rows[-1][0] == 5
    assert "starts another" in capsys.readouterr().err


def test_a_tracker_that_goes_down_costs_no_training(service, model, tmp_path, capsys):
    service.down = True
    assert trainer("sft", model(), tmp_path, trackers=[service.name]).train().model.is_dir()
    said = capsys.readouterr().err
    assert said.count("failed at step 1") == 1 and "hunter2" not in said


def test_only_the_main_process_starts_a_run(service, tmp_path, monkeypatch):
    monkeypatch.setattr(PartialState, "is_main_process", False)
    with trackers.tracking([service.name], StageFolder(tmp_path), True) as log:
        log({"loss": 1.0}, 1)
    assert service.runs == {} and list(tmp_path.iterdir()) == []
