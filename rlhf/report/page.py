"""Gathering what a run's folder holds into the page."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from rlhf.atomic import replacing
from rlhf.data.splits import split_key
from rlhf.errors import UserError
from rlhf.evaluation.intervals import credit
from rlhf.evaluation.ppo_result import PPOResult
from rlhf.evaluation.results import Result
from rlhf.evaluation.stages import RESULTS, TITLES
from rlhf.evaluation.traits import Row
from rlhf.ratings.leaderboard import Leaderboard, rate
from rlhf.ratings.read import read_votes
from rlhf.ratings.votes import Vote
from rlhf.report.charts import Chart, stage_charts
from rlhf.stored import REPORT, StoredStage, stages_in

PAIRS_SHOWN = 4  # in each group
RECENT_SHOWN = 6


@dataclass(frozen=True)
class Section:
    """A stage as the page shows it."""

    title: str
    settings: dict[str, Any]
    data: dict[str, Any] | None
    metrics: list[Row]
    result: Result | None  # None while it is unfinished
    charts: list[Chart]


def write_report(
    run: str | os.PathLike, output: str | os.PathLike | None = None, votes: Sequence[str | os.PathLike] = ()
) -> Path:
    """Write the page, by default in the run's folder. Each file of `votes` adds a leaderboard."""
    folder = Path(run).expanduser()
    path = Path(output).expanduser() if output else folder / REPORT
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path}: a report's name must end in .html.")
    if not (stages := stages_in(folder)):
        raise UserError(f"{folder} holds no run. Give the folder that has sft/, reward/ or ppo/ in it.")
    pages = Environment(loader=PackageLoader("rlhf.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = pages.get_template("page.html").render(
        name=folder.resolve().name,
        sections={name: _section(name, stage) for name, stage in stages.items()},
        exp=math.exp,
        **_about_ppo(stages.get("ppo"), votes),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, f".{os.getpid()}") as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --output.") from error
    return path


def _section(name: str, stage: StoredStage) -> Section:
    result = RESULTS[name].of(stage) if stage.finished else None
    settings, metrics = stage.settings(), stage.rows("metrics.jsonl")
    charts = stage_charts(name, metrics, stage.rows("checks.jsonl"), vars(result) if result else {})
    data = result.data if result else settings.get("data")
    return Section(TITLES[name], settings["config"], data, metrics, result, charts)


def _about_ppo(stage: StoredStage | None, votes: Sequence[str | os.PathLike]) -> dict[str, Any]:
    boards = [(f"From {Path(file).name}", rate(read_votes(file))) for file in votes]
    if not stage or (stage.finished and PPOResult.of(stage).unchanged):
        return {"boards": boards}
    if not stage.finished:
        checks, recent = stage.rows("checks.jsonl"), stage.rows("samples.jsonl")[-RECENT_SHOWN:]
        return {"boards": boards, "last_check": checks[-1] if checks else None, "recent": recent}
    rows = stage.rows("held_out.jsonl")
    score = "judge" if rows and "judge" in rows[0]["after"] else "reward"
    return {
        "boards": [*_boards(rows), *boards],
        "score": score,
        "pairs": _side_by_side(rows, score) if rows else {},
        "departures": stage.rows("departures.jsonl"),
    }


def _gain(row: Row, score: str) -> float:
    return row["after"][score] - row["before"][score]


def _boards(rows: Sequence[Row]) -> Iterator[tuple[str, Leaderboard]]:
    for score, title in (("judge", "By the judge"), ("reward", "By the training reward")):
        if rows and score in rows[0]["after"]:
            gains = ((_gain(row, score), split_key(row["prompt"])) for row in rows)
            yield title, rate(Vote("PPO", "Reference", float(credit(g)), key) for g, key in gains)


def _side_by_side(rows: Sequence[Row], score: str) -> dict[str, list[Row]]:
    """The first rows are a fair sample, since held-out prompts are in order of their hash."""
    by_gain = sorted(rows, key=lambda row: _gain(row, score))
    losses, gains = ([row for row in by_gain if sign * _gain(row, score) > 0] for sign in (-1, 1))
    return {
        "A random sample": list(rows[:PAIRS_SHOWN]),
        f"Regressions: the worst of the {len(losses):,} in {len(rows):,} that lost": losses[:PAIRS_SHOWN],
        f"Gains: the best of the {len(gains):,} that won": gains[::-1][:PAIRS_SHOWN],
    }
