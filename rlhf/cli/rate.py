"""`rlhf rate`: a leaderboard from votes, as a table, JSON or a plot."""

import json
from dataclasses import asdict
from pathlib import Path

from rlhf.cli.parser import add_settings, command_parser, settings_from
from rlhf.console import console, say, show
from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.ratings.leaderboard import LEVEL, Leaderboard, RatingConfig, rate
from rlhf.ratings.read import read_votes


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("path", nargs="+", metavar="FILE", help="Comparisons that name their models, or battle logs.")
    parser.add_argument("--json", action="store_true", help="Print the ratings as JSON.")
    parser.add_argument("--plot", metavar="PICTURE", help="Also draw them, to a .png, .svg or .pdf file.")
    add_settings(parser, RatingConfig)
    add_settings(parser, DataSource)
    options = parser.parse_args(arguments)
    config, tally = settings_from(options, RatingConfig), Tally()
    if options.plot:
        from rlhf.ratings import plot  # matplotlib is slow to import

        plot.check_plot_path(picture := Path(options.plot).expanduser())

    with console.status("rating"):
        board = rate(read_votes(settings_from(options, DataSource), tally), config)
    if options.json:
        about = {"method": board.method, "votes": board.votes, "prompts": board.prompts, "notes": board.notes}
        print(json.dumps({"ratings": list(map(asdict, board.ratings))} | about | tally.as_dict()))
    else:
        show(table(board))
    for note in [f"{tally}."] * bool(tally.dropped or tally.warnings) + board.notes:
        say(note, "yellow")
    if options.plot:
        plot.save_plot(board, picture)
        say(f"Wrote {picture}.")


def table(board: Leaderboard) -> str:
    """Model names go in the last column, untruncated, so that long or wide names cannot misalign the others."""
    lines = [board.title, "", f"{'#':>3}  {'rating':>6}  {f'{LEVEL:.0%} interval':>14}  {'votes':>9}  model"]
    for place, r in enumerate(board.ratings, 1):
        name = " ".join(r.name.split())
        lines.append(f"{place:>3}  {r.rating:>6.0f}  {r.low:>6.0f} to {r.high:>4.0f}  {r.votes:>9,}  {name}")
    return "\n".join(lines)
