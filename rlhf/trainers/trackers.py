"""Sending a stage's metrics to accelerate's trackers."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers

from rlhf.console import say
from rlhf.errors import UserError
from rlhf.jsonvalues import write_json
from rlhf.runs.folder import StageFolder, read_stored

PROJECT = "rlhf"
RUN_IDS = "runs.json"  # each tracker's id for the stage
MAX_MLFLOW_NAME = 250

type Log = Callable[[Mapping[str, Any], int], None]


def check_trackers(names: Sequence[str]) -> None:
    """accelerate silently skips a tracker that is not installed."""
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"there is no tracker {name!r}. The trackers are {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if not filter_trackers([name], "."):
            raise UserError(f"the tracker {name} is not installed; `pip install {name}`, or remove it from `trackers`.")


@contextmanager
def tracking(names: Sequence[str], stage: StageFolder, cpu: bool) -> Iterator[Log]:
    """A function that logs a row's numbers at a step. A stage that has begun resumes the runs that it had."""
    trackers: dict[str, Any] = {}

    def log(row: Mapping[str, Any], step: int) -> None:
        numbers = {key: float(value) for key, value in row.items() if isinstance(value, int | float)}
        for name, tracker in list(trackers.items()):
            try:
                tracker.log({_mlflow_name(k) if name == "mlflow" else k: v for k, v in numbers.items()}, step=step)
            except Exception as error:  # each library has its own, and none is worth the steps since the checkpoint
                del trackers[name]
                say(f"{name} failed at step {step}, and gets no more of this stage: {_shown(error)}", "yellow")

    with ExitStack() as running:
        # accelerate starts a wandb, trackio or swanlab run on every rank.
        if names and Accelerator(cpu=cpu).is_main_process:
            config = stage.settings()["config"]
            flat = {k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in config.items()}
            stage.trackers.mkdir(exist_ok=True)
            ids = read_stored(path) if (path := stage.trackers / RUN_IDS).exists() and stage.has_begun else {}
            for name in dict.fromkeys(names):
                trackers[name] = running.enter_context(_run(name, stage.folder.resolve(), flat, cpu, ids.get(name)))
                ids |= _run_id(trackers[name])
                write_json(path, ids)
        yield log


@contextmanager
def _run(name: str, folder: Path, settings: dict[str, Any], cpu: bool, run_id: str | None) -> Iterator[Any]:
    for attempt in dict.fromkeys([run_id, None]):
        accelerator = Accelerator(cpu=cpu, log_with=name, project_dir=StageFolder(folder).trackers)
        project, options = _init_arguments(name, folder, attempt)
        try:
            # A resumed run has its settings already, and MLflow refuses to change one.
            accelerator.init_trackers(project, None if attempt else settings, {name: options})
            break
        except Exception as error:
            if attempt is None:
                raise UserError(
                    f"the tracker {name} did not start: {_shown(error)}\nFix that, or remove it from `trackers`."
                ) from None
            say(f"{name} cannot resume its run {attempt}, so it starts another: {_shown(error)}", "yellow")
    (tracker,) = accelerator.trackers
    try:
        yield tracker
    except BaseException:
        with suppress(Exception):  # the stage's own error is the one to show
            _finish(tracker, failed=True)
        raise
    try:
        _finish(tracker, failed=False)
    except Exception as error:
        say(f"{name} could not close its run: {_shown(error)}", "yellow")


def _init_arguments(name: str, folder: Path, run_id: str | None) -> tuple[str, dict[str, Any]]:
    """The project and the tracker's own arguments."""
    run, title = folder.parent.name, "/".join(folder.parts[-2:])
    if name == "mlflow":  # accelerate lets MLflow's environment variables override these
        return PROJECT, {"run_name": title, "run_id": run_id}
    if name == "wandb":  # where arguments override the environment
        ours = {"NAME": ("name", title), "RUN_GROUP": ("group", run), "DIR": ("dir", str(StageFolder(folder).trackers))}
        options = dict(option for variable, option in ours.items() if not os.environ.get(f"WANDB_{variable}"))
        resuming = {"id": run_id, "resume": "allow"} if run_id else {}
        return os.environ.get("WANDB_PROJECT") or PROJECT, options | resuming
    return f"{run}-{folder.name}", {}


def _run_id(tracker: Any) -> dict[str, str]:
    if tracker.name == "mlflow":
        return {"mlflow": tracker.tracker.info.run_id}
    return {"wandb": tracker.tracker.id} if tracker.name == "wandb" else {}


def _finish(tracker: Any, failed: bool) -> None:
    """accelerate marks every run a success. Its `end_training` would also close the process group."""
    if failed and tracker.name == "wandb":
        tracker.tracker.finish(exit_code=1)
    elif failed and tracker.name == "mlflow":
        import mlflow

        mlflow.end_run("FAILED")
    else:
        tracker.finish()


def _mlflow_name(name: str) -> str:
    """MLflow takes few characters. Its file store makes paths of names, so `reward` rules out `reward/NAME`."""
    log = "checks/" if name.startswith("checks/") else ""
    legal = re.sub(r"[^\w.\- ]", "_", name.removeprefix(log).replace("/", "."))
    return (log + legal)[:MAX_MLFLOW_NAME].rstrip(" .")


def _shown(error: Exception) -> str:
    """A server's address may hold a password."""
    return re.sub(r"(?<=://)[^/\s]*@", "", f"{type(error).__name__}: {error}")
