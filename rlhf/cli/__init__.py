"""The `rlhf` command. A command's module is imported only when it runs, so that the others start at once."""

import importlib
import os
import sys

from rlhf.errors import UserError
from rlhf.stages import STAGES

# name: (module in this package with `main(name, arguments)`, one line of help)
COMMANDS = {
    "run": ("train", "run every stage of a recipe; finished stages are skipped"),
    **{stage: ("train", kind.summary) for stage, kind in STAGES.items()},
    "init": ("init", "write a commented recipe and sample data to edit"),
    "preview": ("preview", "show a recipe's rows as each stage reads them, with the loss marked"),
    "plan": ("plan", "a recipe's memory and FLOPs on a GPU, or what a budget buys"),
    "import": ("import_", "turn labels in any known layout into comparisons"),
    "rate": ("rate", "rank models by their votes"),
    "sample": ("sample", "sample replies to label, or the best of them to distil"),
    "label": ("label", "label replies in a local page"),
    "score": ("score", "a reward's or judge's scores for replies, or its accuracy on votes"),
    "compare": ("compare", "win rates and ratings among policies, under any judge"),
    "report": ("report", "write a run's report.html"),
    "chat": ("chat", "talk to a model, or to two side by side"),
    "export": ("export", "write a model that plain transformers serves"),
}


def usage() -> str:
    commands = "\n".join(f"  {name:<9}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        f"usage: rlhf COMMAND [options]\n\n{commands}\n\n"
        "`rlhf COMMAND --help` lists a command's options. To begin: rlhf run quickstart"
    )


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(usage())
        return 0
    from rlhf.console import printable, say_once

    say_once.cache_clear()
    try:
        if name not in COMMANDS:
            raise UserError(f"there is no command {name!r}. The commands are {', '.join(COMMANDS)}.")
        importlib.import_module(f"rlhf.cli.{COMMANDS[name][0]}").main(name, rest)
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `| head`; Python would try to flush the pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0
