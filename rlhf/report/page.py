"""Gathering what a run's folder holds, and writing the page."""

import math
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from rlhf.atomic import process_tag, replacing
from rlhf.console import say
from rlhf.errors import UserError
from rlhf.report.answers import SHOWN, Answers
from rlhf.report.boards import file_boards, own_boards
from rlhf.report.methods import methods_view
from rlhf.report.names import base_name
from rlhf.report.stages import StageView
from rlhf.report.verdict import Verdict
from rlhf.report.votes import VotesFile
from rlhf.report.words import counted, duration
from rlhf.runs.folder import REPORT, check_replaceable, stages_in, stored_methods
from rlhf.runs.results.policy import PolicyResult
from rlhf.stages import POLICIES

RECENT_SHOWN = 6
NO_POLICY = "No PPO or DPO stage has finished, so the votes in {} decide nothing yet."


def write_report(
    run: str | os.PathLike, output: str | os.PathLike | None = None, votes: Sequence[str | os.PathLike] = ()
) -> Path:
    """Write the page, by default in the run's folder.

    Each file of `votes` adds a leaderboard, and people's votes on the run's policy decide the verdict.
    """
    folder = Path(run).expanduser()
    path = Path(output).expanduser() if output else folder / REPORT
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path}: a report's name must end in .html.")
    check_replaceable(path)
    if not stages_in(folder):
        raise UserError(f"{folder} holds no run. Give the folder that has sft/, reward/, dpo/ or ppo/ in it.")
    distinct = {Path(file).expanduser().resolve(): file for file in votes}  # or its votes would count twice
    contents = _contents(folder.resolve(), list(map(VotesFile.read, distinct.values())))
    page = _templates().get_template("page.html").render(contents)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, process_tag(path)) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --output.") from error
    for remark in contents["remarks"]:
        say(remark, "yellow")
    return path


def _templates() -> Environment:
    templates = Environment(loader=PackageLoader("rlhf.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"counted": counted, "duration": duration, "exp": math.exp}
    templates.filters |= {"percent": "{:.0%}".format, "number": "{:,}".format}
    return templates


def _contents(run: Path, files: Sequence[VotesFile]) -> dict[str, Any]:
    stages = {name: StageView.of(name, folder) for name, folder in stages_in(run).items()}
    policy = next((stages[name] for name in reversed(POLICIES) if name in stages), None)  # whose replies are shown
    methods = stored_methods(run)
    contents: dict[str, Any] = {
        "name": run.name,
        "base": base_name(next(iter(stages.values())).folder),
        "now": datetime.now().astimezone(),
        "stages": stages,
        "policy": policy,
        "methods": methods and methods_view(methods),
        "boards": [board for file in files for board in file_boards(file)],
        "shown": SHOWN,
    }
    if not (policy and isinstance(result := policy.result, PolicyResult)):
        recent = policy.folder.rows("samples")[-RECENT_SHOWN:] if policy else []
        return contents | {"recent": recent, "remarks": [NO_POLICY.format(file.name) for file in files]}
    verdict = Verdict.of(policy, result, files)
    contents |= {"verdict": verdict, "remarks": verdict.remarks}
    if not result.unchanged and (rows := policy.folder.rows("held_out")):
        answers = Answers.of(result, rows)
        contents["boards"] += [] if methods else own_boards(answers, verdict.models)
        contents |= {"answers": answers, "token_views": policy.folder.rows("departures")}
    return contents
