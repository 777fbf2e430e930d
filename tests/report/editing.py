"""Changing what a stored run says, and reading its report without a browser."""

import html
import json
import re

from rlhf import write_report
from tests import tiny

WIN, LOSS, EVEN = (0.8, 0.7, 0.9), (0.2, 0.1, 0.3), (0.5, 0.4, 0.6)


def edit_summary(stage, **changes):
    summary = json.loads((stage / "summary.json").read_text()) | changes
    (stage / "summary.json").write_text(json.dumps(summary))
    return summary


def edit_log(path, change):
    return tiny.write_rows(path, [change(n, row) for n, row in enumerate(tiny.rows_of(path))])


def rates(raw, controlled=None, prefix=""):
    names = ("win_rate", "low", "high", "controlled_win_rate", "controlled_low", "controlled_high")
    return {prefix + name: value for name, value in zip(names, (*raw, *(controlled or raw)), strict=True)}


def judged(run, reference, start, at_equal_length=None):
    """Make the judge's win rates these."""
    against_start = edit_summary(run / "ppo")["against_start"] | rates(start)
    return edit_summary(run / "ppo", against_start=against_start, **rates(reference, at_equal_length, "judge_"))


def sections(run, votes=()):
    """Each section's text by its id, and the verdict's colour as "outcome"."""
    page = write_report(run, votes=votes).read_text()
    found = re.findall(r'<section id="([\w-]+)"[^>]*>(.*?)</section>', page, re.DOTALL)
    texts = {name: " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split()) for name, body in found}
    return texts | {"outcome": re.search(r'id="verdict" class="card (\w+)"', page)[1]}
