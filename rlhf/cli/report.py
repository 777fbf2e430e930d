"""`rlhf report`: one page about a run, finished or not."""

from rlhf.cli.parser import command_parser
from rlhf.console import say


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("run", metavar="RUN", help="A run's folder, or one stage's.")
    parser.add_argument("--output", help="The page to write. Default: RUN/report.html.")
    parser.add_argument(
        "--votes",
        nargs="+",
        default=[],
        metavar="FILE",
        help="Add a leaderboard from each. People's votes on this run's policy also decide the verdict.",
    )
    options = parser.parse_args(arguments)

    from rlhf.report.page import write_report

    say(f"Wrote {write_report(options.run, options.output, options.votes)}.")
