"""Gathering what a run's folder holds into the page."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from rlhf.atomic import process_tag, replacing
from rlhf.data.splits import prefix_keys
from rlhf.errors import UserError
from rlhf.evaluation.intervals import credit
from rlhf.ratings.leaderboard import Leaderboard, rate
from rlhf.ratings.read import read_votes
from rlhf.ratings.votes import Vote
from rlhf.report.charts import Chart, method_charts, stage_charts
from rlhf.runs.folder import REPORT, LogRow, StageFolder, check_replaceable, stages_in, stored_methods
from rlhf.runs.results import RESULTS, methods_in_words, title_of
from rlhf.runs.results.base import Result
from rlhf.runs.results.policy import PolicyResult
from rlhf.stages import POLICIES

PAIRS_SHOWN = 4  # in each group
RECENT_SHOWN = 6


@dataclass(frozen=True)
class StageView:
    """A stage as the page shows it."""

    title: str
    settings: dict[str, Any]
    data: dict[str, Any] | None
    metrics: list[LogRow]
    seconds: float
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
    check_replaceable(path)
    if not (stages := stages_in(folder)):
        raise UserError(f"{folder} holds no run. Give the folder that has sft/, reward/, dpo/ or ppo/ in it.")
    pages = Environment(loader=PackageLoader("rlhf.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    sections = {name: _section(name, stage) for name, stage in stages.items()}
    policy = next((name for name in reversed(POLICIES) if name in stages), None)  # whose replies are shown
    methods = stored_methods(folder)
    shown = _about_policy(stages[policy], sections[policy]) if policy else {}
    own = [] if methods else shown.get("boards", [])
    shown["boards"] = own + [(f"From {Path(file).name}", rate(read_votes(file))) for file in votes]
    if methods:
        shown["methods"] = methods | {"findings": methods_in_words(methods), "charts": method_charts(methods["models"])}
    page = pages.get_template("page.html").render(
        name=folder.resolve().name, sections=sections, policy=sections.get(policy or ""), exp=math.exp, **shown
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, process_tag(path)) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --output.") from error
    return path


def _section(name: str, stage: StageFolder) -> StageView:
    settings, metrics = stage.settings(), stage.rows("metrics")
    result, member = RESULTS[settings["stage"]].of(stage) if stage.finished else None, name.partition("-")[2]
    charts = stage_charts(settings["stage"], metrics, stage.rows("checks"), vars(result) if result else {})
    data = result.data if result else settings.get("data")
    return StageView(
        f"{title_of(stage)} {member}".strip(), settings["config"], data, metrics, stage.seconds, result, charts
    )


def _about_policy(stage: StageFolder, section: StageView) -> dict[str, Any]:
    if not isinstance(section.result, PolicyResult):
        checks, recent = stage.rows("checks"), stage.rows("samples")[-RECENT_SHOWN:]
        return {"last_check": checks[-1] if checks else None, "recent": recent}
    if section.result.unchanged or not (rows := stage.rows("held_out")):
        return {}
    score = next((name for name in ("judge", "reward") if name in rows[0]["after"]), None)
    rows = [row for row in rows if score is None or row["after"][score] is not None]  # those with a verdict
    return {
        "boards": list(_boards(rows, section.title)),
        "score": score,
        "pairs": _side_by_side(rows, score),
        "departures": stage.rows("departures"),
    }


def _gain(row: LogRow, score: str) -> float:
    return row["after"][score] - row["before"][score]


def _boards(rows: Sequence[LogRow], name: str) -> Iterator[tuple[str, Leaderboard]]:
    for score, title in (("judge", "By the judge"), ("reward", "By the training reward")):
        if score in rows[0]["after"]:
            gains = ((_gain(row, score), prefix_keys(row["prompt"])) for row in rows)
            yield title, rate(Vote(name, "Reference", float(credit(g)), key) for g, key in gains)


def _side_by_side(rows: Sequence[LogRow], score: str | None) -> dict[str, list[LogRow]]:
    """The first rows are a fair sample, since held-out prompts are in order of their hash."""
    if score is None:
        return {"A random sample": list(rows[: 2 * PAIRS_SHOWN])}
    by_gain = sorted(rows, key=lambda row: _gain(row, score))
    losses, gains = ([row for row in by_gain if sign * _gain(row, score) > 0] for sign in (-1, 1))
    return {
        "A random sample": list(rows[:PAIRS_SHOWN]),
        f"Regressions: the worst of the {len(losses):,} in {len(rows):,} that lost": losses[:PAIRS_SHOWN],
        f"Gains: the best of the {len(gains):,} that won": gains[::-1][:PAIRS_SHOWN],
    }
