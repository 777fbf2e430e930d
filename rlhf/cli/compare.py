"""`rlhf compare`: win rates, ratings and traits of policies on held-out prompts."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.cli.parser import (
    SCORER_HELP,
    add_sampling,
    add_settings,
    command_parser,
    output_from,
    prompts_from,
    rewards_from,
    settings_from,
)
from rlhf.config import SharedConfig
from rlhf.console import say, show
from rlhf.data.records import Comparison
from rlhf.data.write import to_json, write_jsonl
from rlhf.errors import UserError
from rlhf.evaluation.config import CompareConfig
from rlhf.rewards.config import JudgeConfig

NO_OPPONENT = (
    "--output holds verdicts between models, so name a second model. To rank one model's own replies, write them with "
    "`rlhf sample MODEL --samples N`, then run `rlhf score REWARD_MODEL FILE --output VOTES` or `rlhf label`."
)


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="Hub names or folders. The first is the baseline.")
    parser.add_argument("--judge", required=True, help=SCORER_HELP)
    parser.add_argument("--output", help="Also write the verdicts to this file, as comparisons.")
    parser.add_argument("--json", action="store_true", help="Print the metrics as JSON.")
    add_settings(parser, JudgeConfig, prefix="judge_")
    add_sampling(parser, CompareConfig, "whose mean is reported, and which picks for --best-of")
    options = parser.parse_args(arguments)
    config, judging = settings_from(options, CompareConfig), settings_from(options, JudgeConfig, "judge_")
    rewards, running = rewards_from(options), SharedConfig(precision=options.precision)
    if options.overwrite and not options.output:
        raise UserError("--overwrite is an option of --output, which is not given.")
    if options.output and len(options.models) == 1 and not config.best_of:
        raise UserError(NO_OPPONENT)
    output: Path | None = output_from(options, prompts_from(options)) if options.output else None

    from rlhf.evaluation.compare import compare

    compared = compare(
        options.models, prompts_from(options), options.judge, config, judging, rewards=rewards, running=running
    )
    if output:
        write_jsonl(output, map(to_json, compared.verdicts), overwrite=options.overwrite)
    say(f"{options.prompts}: {compared.prompts}.")
    show(json.dumps(compared.as_dict()) if options.json else table(compared))
    for note in compared.notes:
        say(note, "yellow")
    if len(compared.models) == 1 and compared.models[0].score is None:
        say("This judge compares two models' replies, so it had nothing to judge. Name a second model.", "yellow")
    if output:
        judged = sum(isinstance(verdict, Comparison) for verdict in compared.verdicts)
        unjudged = f", and {count:,} pairs that got no verdict" if (count := len(compared.verdicts) - judged) else ""
        say(f"Wrote {judged:,} model-labelled comparisons to {output}{unjudged}.")


def table(compared: Any) -> str:
    """A line for each metric and a column for each model, which is numbered so that no name can shift a column."""
    ratings = {rating.name: rating for rating in compared.ratings}

    def ranged(owner: Callable[[Any], Any], names: str, style: str) -> list[str | None]:
        metrics = [[getattr(owner(each), name, None) for name in names.split()] for each in compared.models]
        layout = f"{{:{style}}}" + f" ({{:{style}}} to {{:{style}}})" * (len(names.split()) > 1)
        return [None if None in each else layout.format(*each) for each in metrics]

    def own(names: str, style: str) -> list[str | None]:
        return ranged(lambda each: each, names, style)

    rows: dict[str, list[str | None]] = {
        "": [f"[{at + 1}]" for at in range(len(compared.models))],
        "wins against [1]": ranged(lambda each: each.wins, "win_rate low high", ".1%"),
        "  at equal length": ranged(
            lambda each: each.wins, "controlled_win_rate controlled_low controlled_high", ".1%"
        ),
        "Elo": ranged(lambda each: ratings.get(each.name), "rating low high", ".0f"),
        "judge's score": own("score score_low score_high", ".3f"),
        "reward": own("reward reward_low reward_high", ".3f"),
        "toxicity": own("toxicity toxicity_low toxicity_high", ".3f"),
        "tokens": own("length", ".1f"),
        **{name: own(name, ".1%") for name in ("unfinished", "empty", "repetition", "diversity")},
        "KL from [1]": own("kl", ".2f"),
        "perplexity under [1]": own("perplexity", ".1f"),
    }
    cells = {title: [cell or "-" for cell in row] for title, row in rows.items() if any(row)}
    widths = [max(map(len, column)) + 3 for column in zip(*cells.values(), strict=True)]
    about = "{samples} x {:,} prompts at temperature {temperature:g}, up to {max_new_tokens} tokens".format(
        compared.prompts.kept, **compared.sampling
    )
    lines = [f"Judged by {compared.judge['name']}: {about}. Ranges are 95% intervals.", ""]
    lines += [f"[{at + 1}] {each.name}" for at, each in enumerate(compared.models)] + [""]
    return "\n".join(lines + [f"{title:<20}" + "".join(map(str.rjust, row, widths)) for title, row in cells.items()])
