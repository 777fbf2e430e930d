"""`rlhf import`: convert preference data in any known format to comparisons, and summarise the labels' quality."""

import json
import operator
from dataclasses import asdict
from itertools import takewhile

from rlhf.cli.parser import Parser, add_settings, command_parser, settings_from
from rlhf.console import console, show
from rlhf.data.formats import formats
from rlhf.data.importing import import_comparisons
from rlhf.data.messages import excerpt
from rlhf.data.records import Comparison
from rlhf.data.source import DataSource
from rlhf.data.tally import PLACES_KEPT, Tally
from rlhf.ratings.label_summary import LabelQuality, LabelSummary

EXCERPT = 100  # characters
STATUS_EVERY = 10_000  # votes


def main(name: str, arguments: list[str]) -> None:
    options = _parser(name).parse_args(arguments)
    source = settings_from(options, DataSource)
    summary = LabelSummary()
    with console.status("reading") as status:

        def observe(comparison: Comparison) -> None:
            summary.add(comparison)
            if len(summary) % STATUS_EVERY == 0:
                status.update(f"{len(summary):,} votes")

        tally = import_comparisons(source, options.output, to=options.to, overwrite=options.overwrite, observe=observe)
        quality = summary.quality()
    if options.json:
        details = {"places": tally.places, "warnings": tally.warnings, "summary": asdict(quality)}
        print(json.dumps(tally.as_dict() | details))
        return
    examples = [line for comparison in summary.examples for line in _example(comparison)]
    use = "TRL's trainers read it" if options.to == "pairs" else "To train on it, make it a recipe's reward.data"
    lines = [*_count_lines(tally), "", *_quality_lines(quality), "", *examples, f"Wrote {options.output}. {use}."]
    show("\n".join(lines))


def _parser(name: str) -> Parser:
    parser = command_parser(name)
    parser.add_argument("path", nargs="+", metavar="FILE", help="Files of labels, or a Hub data set.")
    parser.add_argument("--output", required=True, help="The JSON Lines file to write.")
    parser.add_argument("--to", choices=("comparisons", "pairs"), default="comparisons", help="Pairs are TRL's layout.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    parser.add_argument("--json", action="store_true", help="Print the summary as JSON.")
    add_settings(parser, DataSource, format=f"One of {', '.join(layout.name for layout in formats())}.")
    return parser


def _count_lines(tally: Tally) -> list[str]:
    lines = [f"Read {tally.read:,} votes: kept {tally.kept:,}, dropped {tally.dropped.total():,}."]
    for reason, count in tally.dropped.most_common():
        places = tally.places[reason]
        more = ", ..." if count > len(places) == PLACES_KEPT else ""
        lines.append(f"  {count:,} {reason}: {', '.join(places)}{more}")
    if tally.shortened:
        lines.append(f"  {tally.shortened:,} kept without a missing reply")
    return lines + [f"Warning: {warning}." for warning in tally.warnings]


def _quality_lines(quality: LabelQuality) -> list[str]:
    metrics = {
        "prompts": f"{quality.prompts:,}",
        "votes": f"{quality.votes:,}",
        "pairs of replies": f"{quality.pairs:,}",
        "ties": f"{quality.ties:,}",
        "duplicates": f"{quality.duplicates:,} (kept)",
        "contradictions": f"{quality.contradictions:,} (pairs with votes both ways)",
        "cycles": f"{quality.cycles:,} (prompts whose votes fit no order)",
    }
    if quality.first_wins is not None:
        metrics["first reply wins"] = f"{quality.first_wins:.1%}"
    if quality.first_wins == 1:
        metrics["first reply wins"] += " (as it should, if the file lists the winner first)"
    if quality.longer_wins is not None:
        metrics["longer reply wins"] = f"{quality.longer_wins:.1%}"
    metrics["labellers"] = f"{quality.labellers:,}" if quality.labellers else "not named"
    if quality.agreement is None:
        metrics["agreement"] = "unknown: no pair has votes from two named labellers"
    else:
        alpha = "undefined" if quality.alpha is None else f"{quality.alpha:.3f}"
        metrics["agreement"] = (
            f"{quality.agreement:.1%} on {quality.shared_pairs:,} pairs; Krippendorff's alpha {alpha}"
        )
    if quality.least_agreeing:
        metrics["agree least"] = ", ".join(
            f"{excerpt(who.name, EXCERPT)} ({who.agreement:.0%} on {who.shared_pairs:,} pairs)"
            for who in quality.least_agreeing
        )
    return [f"{name:<19}{value}" for name, value in metrics.items()]


def _example(comparison: Comparison) -> list[str]:
    prompt, ranks = comparison.prompt, comparison.ranks
    best, worst = (comparison.replies[ranks.index(rank)].text for rank in (min(ranks), max(ranks)))
    shared = sum(1 for _ in takewhile(bool, map(operator.eq, best, worst)))
    if shared > EXCERPT // 2:  # show where the two differ
        best, worst = (f"...{reply[shared - EXCERPT // 4 :]}" for reply in (best, worst))
    shown = {"prompt": prompt, "  won": best, "  lost": worst}
    return [*(f"{title:<8}{excerpt(text, EXCERPT)}" for title, text in shown.items()), ""]
