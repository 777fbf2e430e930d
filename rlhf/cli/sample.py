"""`rlhf sample`: replies from one or more models, to label here or in Label Studio."""

import shlex

from rlhf.cli.parser import add_prompts, add_settings, command_parser, output_from, prompts_from, settings_from
from rlhf.console import say
from rlhf.data.tally import Tally
from rlhf.data.write import to_json, write_jsonl
from rlhf.errors import UserError
from rlhf.evaluation.config import SampleConfig
from rlhf.labeling.label_studio import config_path, write_tasks


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub name, or a model's or a stage's folder.")
    add_prompts(parser)
    parser.add_argument("--output", required=True, help="The file to write.")
    parser.add_argument("--to", choices=("replies", "label-studio"), default="replies", help="The layout to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    add_settings(parser, SampleConfig)
    options = parser.parse_args(arguments)
    config, output, tally = settings_from(options, SampleConfig), output_from(options, [options.prompts]), Tally()
    if options.to == "label-studio":
        config_path(output)
        if config.samples == 1 == len(options.models):
            raise UserError("a task needs two replies: raise --samples, or name a second model.")

    from rlhf.evaluation.sampling import sample_candidates

    candidates = sample_candidates(options.models, prompts_from(options), config, tally)
    say(f"{options.prompts}: {tally}.")
    if options.to == "label-studio":
        say(f"Wrote {output} and {write_tasks(candidates, output, config.seed)}.")
        say("Next: paste the XML into a Label Studio project's labelling interface, and import the tasks.")
    else:
        write_jsonl(output, map(to_json, candidates), overwrite=options.overwrite)
        say(f"Wrote {sum(len(each.replies) for each in candidates):,} replies to {output}.")
        say(f"Next: {shlex.join(['rlhf', 'label', str(output), '--output', 'votes.jsonl'])}")
