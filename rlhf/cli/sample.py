"""`rlhf sample`: replies from one or more models, to label here or in Label Studio; or the best of them, to distil."""

__lazy_modules__ = ["rlhf.evaluation.sampling", "rlhf.rollout.policies"]  # which import torch

import shlex
from pathlib import Path
from typing import Any

from rlhf.cli.parser import (
    add_sampling,
    command_parser,
    output_from,
    prompts_from,
    rewards_from,
    settings_from,
)
from rlhf.config import SharedConfig
from rlhf.console import say
from rlhf.data.tally import Tally
from rlhf.data.write import to_json, write_jsonl
from rlhf.errors import UserError
from rlhf.evaluation.sampling import sample_best, sample_candidates
from rlhf.labeling.label_studio import config_path, write_tasks
from rlhf.rollout.config import SampleConfig
from rlhf.rollout.policies import PolicySet


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub name, or a model's or a stage's folder.")
    parser.add_argument("--output", required=True, help="The file to write.")
    parser.add_argument("--to", choices=("replies", "label-studio"), default="replies", help="The layout to write.")
    parser.add_argument("--best-of", type=int, help="Write only the best of this many replies, as data for SFT.")
    add_sampling(parser, SampleConfig, "which picks for --best-of")
    options = parser.parse_args(arguments)
    running = SharedConfig(precision=options.precision)
    config, output = settings_from(options, SampleConfig), output_from(options, prompts_from(options))
    (_to_label if options.best_of is None else _to_distil)(options, config, running, output)


def _to_label(options: Any, config: SampleConfig, running: SharedConfig, output: Path) -> None:
    if rewards_from(options):
        raise UserError("--reward picks for --best-of N. To score every reply, sample them and run `rlhf score`.")
    if options.to == "label-studio":
        config_path(output)
        if config.samples == 1 == len(options.models):
            raise UserError("a task needs two replies: raise --samples, or name a second model.")
    policies, tally = PolicySet(options.models, config, config.chat, running), Tally()
    samples = config.samples or (2 if len(options.models) == 1 else 1)
    candidates = sample_candidates(policies, prompts_from(options), samples, tally)
    say(f"{options.prompts}: {tally}.")
    replies = [reply for each in candidates for reply in each.replies]
    if (cut := sum(reply.cut_off for reply in replies)) and not isinstance(candidates[0].prompt, str):
        say(f"{cut:,} of {len(replies):,} replies are cut off, and marked so; raise --max-new-tokens.", "yellow")
    if options.to == "label-studio":
        say(f"Wrote {output} and {write_tasks(candidates, output, config.seed)}.")
        say("Next: paste the XML into a Label Studio project's labelling interface, and import the tasks.")
    else:
        write_jsonl(output, map(to_json, candidates), overwrite=options.overwrite)
        say(f"Wrote {len(replies):,} replies to {output}.")
        say(f"Next: {shlex.join(['rlhf', 'label', str(output), '--output', 'votes.jsonl'])}")


def _to_distil(options: Any, config: SampleConfig, running: SharedConfig, output: Path) -> None:
    rewards = rewards_from(options)
    if options.best_of < 1 or config.samples or options.to != "replies":
        raise UserError(
            "--best-of takes a number of at least 1, and writes one reply a prompt: drop --samples and --to."
        )
    if options.best_of * len(options.models) > 1 and not rewards:
        raise UserError("--best-of needs --reward to pick by.")
    policies, tally = PolicySet(options.models, config, config.chat, running), Tally()
    best = sample_best(policies, prompts_from(options), options.best_of, rewards, tally)
    say(f"{options.prompts}: {tally}.")
    if not best:
        raise UserError("there is no reply to write.")
    write_jsonl(output, map(to_json, best), overwrite=options.overwrite)
    say(f"Wrote {len(best):,} model-written demonstrations to {output}.")
    raw = isinstance(best[0].prompt, str)
    if (cut := sum(each.cut_off for each in best)) and not raw:
        say(f"{cut:,} are cut off, and will not teach a model to stop; raise --max-new-tokens.", "yellow")
    say(f"Next: make it a recipe's sft.data{', with `chat: false`' * raw}, for this model or any other.")
