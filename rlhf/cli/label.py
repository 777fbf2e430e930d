"""`rlhf label`: serve the labelling page until interrupted."""

import shlex
from contextlib import suppress
from pathlib import Path

from rlhf.cli.parser import add_settings, command_parser, settings_from
from rlhf.console import say
from rlhf.data.read import read_candidates
from rlhf.data.records import Candidates
from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.data.write import check_not_an_input
from rlhf.errors import UserError
from rlhf.labeling.pairs import MAX_PAIRS, NO_PAIRS, count_pairs, groups_of, make_pairs
from rlhf.labeling.queue import LabelConfig, LabelQueue
from rlhf.labeling.server import HOST, listen, serve
from rlhf.labeling.store import open_store

READING = ("encoding", "sheet", "skip_malformed")


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("file", help="prompts with their replies, as `rlhf sample` writes them")
    parser.add_argument("--output", required=True, help="the .jsonl file of votes; if it exists, labelling resumes")
    parser.add_argument(
        "--reward",
        action="append",
        help="a reward model, to show its most uncertain pairs first; repeat it to show first where several disagree",
    )
    parser.add_argument("--port", type=int, default=8377, help="the port on 127.0.0.1; 0 takes any free one")
    add_settings(parser, LabelConfig)
    add_settings(parser, DataSource, READING)
    options = parser.parse_args(arguments)
    config = settings_from(options, LabelConfig)
    source = DataSource(options.file, **{setting: options[setting] for setting in READING})
    output = Path(options.output).expanduser()
    check_not_an_input(output, source)

    groups = _read_groups(source, config)
    with open_store(output) as store, listen(options.port) as listener:
        rewards = []
        if options.reward:
            from rlhf.rewards.model import RewardModel  # this alone needs torch

            rewards = [RewardModel(name) for name in options.reward]
        queue = LabelQueue(make_pairs(groups, config.seed, config.pairs_per_prompt, rewards), store, config)
        rewards.clear()  # the models are not needed while people label
        say(f"Pairs: {len(queue.pairs):,}. Votes on them so far: {queue.votes.sum():,}.")
        say(f"Open http://{HOST}:{listener.getsockname()[1]}/ to label. Each vote is saved at once; Ctrl+C stops.")
        with suppress(KeyboardInterrupt):  # it is the usual way to finish, not a failure
            serve(queue, listener)
        say(f"Votes on these pairs in {output}: {queue.votes.sum():,}. Run the same command to resume.")
        if queue.votes.any():
            rate = shlex.join(["rlhf", "rate", str(output)])
            say(f"Next: make it a recipe's reward.data. If several models wrote the replies, `{rate}` ranks them.")


def _read_groups(source: DataSource, config: LabelConfig) -> list[Candidates]:
    tally = Tally()
    groups = groups_of(read_candidates(source, tally), config.seed, tally)
    if not groups:
        raise UserError(f"{source.path}: {NO_PAIRS}")
    if (count := count_pairs(groups, config.pairs_per_prompt)) > MAX_PAIRS:
        per_prompt = MAX_PAIRS // len(groups)
        advice = f"Give --pairs-per-prompt {per_prompt} or less." if per_prompt else "Split the file."
        raise UserError(f"{source.path}: that makes {count:,} pairs, and the maximum is {MAX_PAIRS:,}. {advice}")
    say(f"{source.path}: {tally}.")
    return groups
