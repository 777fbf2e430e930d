"""`rlhf sample`: replies from one or more models, to label here or in Label Studio."""

import shlex
from pathlib import Path

from rlhf.cli.parser import add_settings, command_parser, settings_from
from rlhf.config import SampleConfig
from rlhf.console import say
from rlhf.data.read import read_prompts
from rlhf.data.source import DataSource
from rlhf.data.tally import Tally
from rlhf.data.write import check_writable, to_json, write_jsonl
from rlhf.errors import UserError
from rlhf.labeling.label_studio import config_path, write_tasks

READING = ("name", "split", "data_dir", "encoding", "sheet", "prompt", "skip_malformed")


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A Hub name, or a model's or a stage's folder.")
    parser.add_argument("--prompts", required=True, help="A file or Hub data set of prompts, Q&A or comparisons.")
    parser.add_argument("--output", required=True, help="The file to write.")
    parser.add_argument("--to", choices=("replies", "label-studio"), default="replies", help="The layout to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    parser.add_argument(
        "--chat", type=bool | None, help="If false, prompts are raw text. Default: as the models were trained."
    )
    add_settings(parser, SampleConfig)
    add_settings(parser, DataSource, READING)
    options = parser.parse_args(arguments)
    config, output, tally = settings_from(options, SampleConfig), Path(options.output).expanduser(), Tally()
    if output.resolve() == Path(options.prompts).expanduser().resolve():
        raise UserError(f"{output}: the replies need a file of their own. Give --output another name.")
    check_writable(output, options.overwrite)
    if options.to == "label-studio":
        config_path(output)
        if config.samples == 1 == len(options.models):
            raise UserError("a task needs two replies: raise --samples, or name a second model.")
    source = DataSource(options.prompts, **{setting: options[setting] for setting in READING})

    from rlhf.evaluation.sampling import sample_candidates

    chat = _trained_on_chat(options.models) if options.chat is None else options.chat
    prompts = list(read_prompts(source, tally, chat=chat))
    candidates = sample_candidates(options.models, prompts, config, tally)
    say(f"{options.prompts}: {tally}.")
    if options.to == "label-studio":
        say(f"Wrote {output} and {write_tasks(candidates, output, config.seed)}.")
        say("Next: paste the XML into a Label Studio project's labelling interface, and import the tasks.")
    else:
        write_jsonl(output, map(to_json, candidates), overwrite=options.overwrite)
        say(f"Wrote {sum(len(each.replies) for each in candidates):,} replies to {output}.")
        say(f"Next: {shlex.join(['rlhf', 'label', str(output), '--output', 'votes.jsonl'])}")


def _trained_on_chat(models: list[str]) -> bool:
    from rlhf.models.folders import read_notes, resolve

    kinds = {notes["chat"] for model in models if (notes := read_notes(resolve(model)))}
    if len(kinds) > 1:
        raise UserError("some of these models were trained on chat and some on raw text; choose with --chat.")
    return kinds != {False}
