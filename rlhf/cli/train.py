"""`rlhf run`, and the commands that run one stage of a recipe."""

import argparse
import os
import shlex
from pathlib import Path

from rlhf.cli.parser import command_parser
from rlhf.console import say
from rlhf.data.source import is_hub_name, listed
from rlhf.errors import UserError
from rlhf.recipe.keys import add_recipe_arguments
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.sections import Recipe
from rlhf.runs.folder import REPORT
from rlhf.stages import STAGES


def _add_own(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="A YAML file, or the name of a bundled recipe such as quickstart.")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--from",
        dest="redo_from",
        choices=list(STAGES),
        help="Archive this stage and the later ones, and redo them.",
    )
    either.add_argument(
        "--extend",
        choices=list(STAGES),
        help="Train this finished stage further, to the recipe's higher epochs or iterations, and redo the later ones.",
    )


def main(name: str, arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        parser = command_parser(name)
        _add_own(parser)
        add_recipe_arguments(parser).print_help()
        return
    if not arguments or arguments[0].startswith("-"):
        raise UserError(
            f"name the recipe first: `rlhf {name} RECIPE [--KEY VALUE ...]`. To try one: rlhf run quickstart"
        )
    own = argparse.ArgumentParser(f"rlhf {name}", allow_abbrev=False)
    _add_own(own)
    options, overrides = own.parse_known_args(arguments)
    recipe = load_recipe(options.recipe, overrides)
    if name != "run" and name not in recipe.stages:
        raise UserError(f"{options.recipe} has no `{name}` stage; it has {', '.join(recipe.stages)}.")

    from rlhf.pipeline import run_recipe

    results = run_recipe(recipe, None if name == "run" else name, options.redo_from, options.extend)
    say("\nWritten:", "bold")
    for stage, result in results.items():
        say(f"  {stage + ':':<10}{_short(result.model)}  (metrics.jsonl and summary.json are beside it)")
    say(f"  {'report:':<10}{_short(recipe.output / REPORT)}")
    say(f"Next: {_next(recipe, name, list(results)[-1], [options.recipe, *overrides])}")


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _next(recipe: Recipe, command: str, last: str, arguments: list[str]) -> str:
    stages = list(recipe.stages)
    if later := stages[stages.index(last) + 1 :]:
        return _getting_votes(recipe, last, later[0]) + shlex.join(["rlhf", later[0], *arguments])
    if recipe.compare and command != "run":
        return f"{shlex.join(['rlhf', 'run', *arguments])}, which compares the methods"
    if recipe.stages[last].kind == "reward":
        return "add a `ppo` or a `dpo` stage to the recipe, and run it again."
    model = shlex.quote(_short(recipe.output / last))
    return f"open the report, try `rlhf chat {model}`, then `rlhf export {model} --output DIR`."


def _getting_votes(recipe: Recipe, last: str, following: str) -> str:
    """The commands that make the following stage's file of votes, if there is none yet."""
    questions, votes = recipe.stages[last].data, recipe.stages[following].data
    missing = [path for path in listed(votes and votes.path) if not (os.path.exists(path) or is_hub_name(path))]
    if not (last == "sft" and following != "ppo" and questions and missing):
        return ""
    sample = ["rlhf", "sample", _short(recipe.output / last), "--prompts", _short(Path(listed(questions.path)[0]))]
    sample += ["--prompt", *listed(questions.prompt)] if questions.prompt else []
    label = ["rlhf", "label", "samples.jsonl", "--output", _short(Path(missing[0]).with_suffix(".jsonl"))]
    commands = [shlex.join([*sample, "--output", "samples.jsonl"]), shlex.join(label), ""]
    return "\n  ".join([f"{_short(Path(missing[0]))} does not exist yet. To collect votes and go on:", *commands])
