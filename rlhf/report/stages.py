"""A stage as the page shows it, finished or not."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from rlhf.config import SupervisedConfig
from rlhf.report.plots import Chart, render
from rlhf.report.reward_plots import reward_plots
from rlhf.report.training_plots import is_penalised, training_plots
from rlhf.runs.folder import LogRow, StageFolder
from rlhf.runs.results import RESULTS, title_of
from rlhf.runs.results.base import Result, RewardResult


@dataclass(frozen=True)
class StageView:
    folder: StageFolder
    kind: str
    title: str
    config: dict[str, Any]
    inputs: dict[str, Any]  # digests of its model and data
    data: dict[str, Any] | None
    metrics: list[LogRow]
    checks: list[LogRow]
    result: Result | None  # None while it is unfinished

    @classmethod
    def of(cls, name: str, folder: StageFolder) -> Self:
        settings = folder.settings()
        result = RESULTS[settings["stage"]].of(folder) if folder.finished else None
        return cls(
            folder=folder,
            kind=settings["stage"],
            title=f"{title_of(folder)} {name.partition('-')[2]}".strip(),
            config=settings["config"],
            inputs=settings["inputs"],
            data=result.data if result else settings.get("data"),
            metrics=folder.rows("metrics"),
            checks=folder.rows("checks"),
            result=result,
        )

    @property
    def unit(self) -> str:
        return "iteration" if self.kind == "ppo" else "step"

    @property
    def planned_steps(self) -> int | None:
        if self.kind == "ppo":
            return self.config["iterations"]
        schedule = SupervisedConfig(epochs=self.config["epochs"], batch_size=self.config["batch_size"])
        return schedule.steps_for(self.data["train"]) if self.data else None

    @property
    def last_written(self) -> datetime:
        """When it finished, or else took its latest step. A run stores no times, so this is its file's."""
        files = self.folder.summary_file, self.folder.log_file("metrics"), self.folder.settings_file
        return datetime.fromtimestamp(next(file for file in files if file.exists()).stat().st_mtime).astimezone()

    @property
    def penalised(self) -> bool:
        return is_penalised(self.checks)

    def charts(self) -> list[Chart]:
        tests = render(reward_plots(self.result)) if isinstance(self.result, RewardResult) else []
        return render(training_plots(self.kind, self.metrics, self.checks)) + tests
