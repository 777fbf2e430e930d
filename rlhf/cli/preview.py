"""`rlhf preview`: a few rows of each stage, as the model will read them."""

import argparse

from rich.console import Console
from rich.text import Text

from rlhf.cli import COMMANDS
from rlhf.console import printable
from rlhf.errors import UserError
from rlhf.recipe.loading import load_recipe

MARKED = {
    "sft": "«...» gets loss",
    "reward": "the score is read at «...»",
    "dpo": "«...» gets loss",
    "ppo": "the policy writes on from the end of each prompt",
}


def main(name: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(f"rlhf {name}", description=COMMANDS[name][1], allow_abbrev=False)
    parser.add_argument("recipe", help="A YAML file or a bundled recipe's name, and then any of a recipe's overrides.")
    parser.add_argument("--rows", type=int, default=3, help="Rows to show of each stage. Default: 3.")
    options, overrides = parser.parse_known_args(arguments)
    if options.rows < 1:
        raise UserError("--rows must be at least 1.")
    recipe = load_recipe(options.recipe, overrides).dated()
    from rlhf.preview import preview

    screen, failures = Console(markup=False, emoji=False, highlight=False, soft_wrap=True), []
    for stage in (stage for stage, section in recipe.stages.items() if stage == section.kind):
        try:
            rows, tally = preview(recipe, stage, options.rows)
        except UserError as error:  # the votes may not exist yet, and the other stages are still worth seeing
            failures.append(f"{stage}: {error}")
            continue
        screen.print(printable(f"== {stage}: {MARKED[stage]}. Of the first rows read, {tally}."), style="bold")
        for number, row in enumerate(rows, 1):
            for title, spans in row.sequences or [("", [])]:
                screen.print(", ".join(filter(None, [f"\n-- example {number}", title, *row.remarks])), style="dim")
                parts = ((printable(f"«{text}»"), "green") if marked else printable(text) for text, marked in spans)
                screen.print(Text.assemble(*parts))
        screen.print()
    if failures:
        raise UserError("\n".join(failures))
