"""`rlhf score`: a scorer's scores for replies, or its accuracy on votes."""

import json
from dataclasses import asdict
from typing import Any

from rlhf.cli.parser import SCORER_HELP, add_precision, add_settings, command_parser, output_from, settings_from
from rlhf.config import SharedConfig
from rlhf.console import say, show
from rlhf.data.messages import excerpt
from rlhf.data.read import has_preferences, read_replies
from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.data.write import to_json, write_jsonl
from rlhf.errors import UserError
from rlhf.rewards.config import RequestConfig, Reward, spelled_out

SHOWN_CHARACTERS = 100
ENDPOINT_KEYS = ("endpoint_model", "rubric")


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("model", metavar="SCORER", help=SCORER_HELP)
    parser.add_argument("path", nargs="+", metavar="FILE", help="Votes in any layout; or Q&A, or sampled replies.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    parser.add_argument("--scores-only", action="store_true", help="Give the scores even if the file has votes.")
    parser.add_argument("--output", help="Write the replies, ranked by their scores, as comparisons.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    parser.add_argument("--tie", type=float, default=0.0, help="In the output, scores this close are a tie.")
    parser.add_argument("--skip-ties", action="store_true", help="Leave rows whose replies all tie out of the output.")
    add_settings(parser, RequestConfig)
    add_settings(parser, Reward, ENDPOINT_KEYS)
    add_settings(parser, DataSource)
    add_precision(parser)
    options = parser.parse_args(arguments)
    keys = asdict(settings_from(options, RequestConfig)) | {key: options[key] for key in ENDPOINT_KEYS}
    spec = Reward(**spelled_out(options.model) | keys)
    source, tally = settings_from(options, DataSource), Tally()
    output = output_from(options, source) if options.output else None
    if not options.tie >= 0:
        raise UserError(f"--tie must be at least 0, not {options.tie}.")
    if not output and (options.tie or options.skip_ties or options.overwrite):
        raise UserError("--tie, --skip-ties and --overwrite are options of --output.")
    measuring = has_preferences(source) and not (options.scores_only or output)

    from rlhf.evaluation import scoring
    from rlhf.rewards.sources import open_judge

    scorer = open_judge(spec, SharedConfig(precision=options.precision), source)
    if measuring:
        metrics = scoring.accuracy_on(scorer, source, tally)
        say(f"{tally}.")
        show(json.dumps(metrics | tally.as_dict()) if options.json else _in_words(metrics))
        return
    rows = list(read_replies(source, tally, chat=scoring.reads_chat(scorer)))
    if output and all(len(row.replies) < 2 for row in rows):
        raise UserError(
            "each prompt has one reply, so there is nothing to rank for --output. Use --json for the scores."
        )
    for model in scorer.models[:1]:
        tally.shortened += sum(model.sequences_of(row.prompt, row.replies)[1] for row in rows)
    scored = scoring.scored(scorer, rows, tally)
    say(f"{tally}.")
    if output:
        votes = (scoring.ranked(row, scores, options.tie, scorer.title) for row, scores in scored)
        kept = (vote for vote in votes if max(vote.ranks) > 1 or not options.skip_ties)
        count = write_jsonl(output, map(to_json, kept), overwrite=options.overwrite)
        left_out = f"; {len(scored) - count:,} whose replies all tie are left out" * options.skip_ties
        say(f"Wrote {count:,} model-labelled comparisons to {output}{left_out}.")
    if options.json:
        show(json.dumps({"rows": [to_json(row) | {"scores": scores} for row, scores in scored]} | tally.as_dict()))
    elif not output:
        show("\n".join(line for row, scores in scored for line in _listed(row, scores)))


def _listed(row: Any, scores: list[float]) -> list[str]:
    prompt, *replies = (excerpt(text, SHOWN_CHARACTERS) for text in (row.prompt, *(r.shown for r in row.replies)))
    return [prompt, *(f"{score:>9.3f}  {reply}" for score, reply in zip(scores, replies, strict=True))]


def _in_words(metrics: dict[str, Any]) -> str:
    from rlhf.runs.results.base import accuracy_in_words

    lines = accuracy_in_words(metrics, "pairs")
    if held_out := metrics.get("held_out"):
        lines.append("The model was trained on some of these prompts, which flatters those figures.")
        lines += accuracy_in_words(held_out, "pairs that it was not trained on") if held_out["pairs"] else []
    return "\n".join(lines)
