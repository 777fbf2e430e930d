"""`rlhf label`: serve the labelling page until interrupted."""

from contextlib import suppress
from pathlib import Path

from rlhf.cli.parser import add_settings, command_parser, settings_from
from rlhf.console import say
from rlhf.data.read import read_candidates
from rlhf.data.tally import Tally
from rlhf.data.write import check_not_read
from rlhf.errors import UserError
from rlhf.labeling.desk import Desk, LabelConfig
from rlhf.labeling.pairs import NO_PAIRS, Pair, first_of_each_prompt, least_sure_first, make_pairs
from rlhf.labeling.server import HOST, listen, serve
from rlhf.labeling.store import open_store


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("file", help="prompts with their replies, as `rlhf sample` writes them")
    parser.add_argument("--output", required=True, help="the .jsonl file of votes; if it exists, labelling goes on")
    parser.add_argument(
        "--reward",
        action="append",
        help="a reward model, whose least sure pairs come first; or, repeated, several, whose disagreements do",
    )
    parser.add_argument("--port", type=int, default=8377, help="the port on 127.0.0.1; 0 takes any free one")
    add_settings(parser, LabelConfig)
    options = parser.parse_args(arguments)
    config = settings_from(options, LabelConfig)
    output = Path(options.output).expanduser()
    check_not_read(output, options.file)

    pairs = _read_pairs(options.file, config.seed)
    with open_store(output) as store, listen(options.port) as listener:
        if options.reward:
            from rlhf.rewards.model import RewardModel  # this alone needs torch

            pairs = least_sure_first(pairs, *map(RewardModel, options.reward))
        if config.pairs_per_prompt:
            pairs = first_of_each_prompt(pairs, config.pairs_per_prompt)
        desk = Desk(pairs, store, config)
        say(f"Pairs: {len(pairs):,}. Votes on them so far: {desk.votes.sum():,}.")
        say(f"Open http://{HOST}:{listener.getsockname()[1]}/ to label. Each vote is saved at once; Ctrl+C stops.")
        with suppress(KeyboardInterrupt):  # it is the usual way to finish, not a failure
            serve(desk, listener)
        say(f"Votes on these pairs in {output}: {desk.votes.sum():,}. Run the same command to go on.")


def _read_pairs(file: str, seed: int) -> list[Pair]:
    tally = Tally()
    pairs = make_pairs(read_candidates(file, tally), seed, tally)
    if not pairs:
        raise UserError(f"{file}: {NO_PAIRS}")
    say(f"{file}: {tally}.")
    return pairs
