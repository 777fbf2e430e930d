"""`rlhf export`: write a trained model as a folder that plain transformers can load."""

import os

from rlhf.cli.parser import command_parser
from rlhf.console import say


def main(name: str, arguments: list[str]) -> None:
    parser = command_parser(name)
    parser.add_argument("model", metavar="MODEL", help="A stage's folder, or a model's or an adapter's.")
    parser.add_argument("--output", required=True, help="A new folder.")
    parser.add_argument("--adapter", action="store_true", help="Write a policy's LoRA adapter, not a merged model.")
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 is half the size, and rounds the update."
    )
    options = parser.parse_args(arguments)

    from rlhf.exporting.servers import vllm_refusal
    from rlhf.exporting.write import export

    result = export(options.model, options.output, adapter=options.adapter, precision=options.precision)
    say(
        f"Wrote {options.output}. Under plain transformers, a {result.unit} differs from the trained model's by "
        f"{result.mean_difference:.1e} on average, and by at most {result.largest_difference:.1e}."
    )
    if result.base and os.path.isabs(result.base):
        say(f"The adapter needs {result.base}; to serve it on another machine, leave out --adapter.", "yellow")
    if result.base and (reason := vllm_refusal(str(result.folder))):
        say(f"vLLM refuses this adapter, because {reason}; to serve it there, leave out --adapter.", "yellow")
    say(f"Next: {os.path.join(options.output, 'README.md')} shows how to use it.")
