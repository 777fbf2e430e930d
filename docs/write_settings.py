"""Writes settings.md from the config classes: python docs/write_settings.py"""

import json
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

from jsonargparse import ArgumentParser

from rlhf.config import Guard, LoRA
from rlhf.data.source import DataSource
from rlhf.recipe.keys import add_recipe_arguments
from rlhf.recipe.sections import COMPARE, CONFIGS
from rlhf.rewards.config import Reward

OPTIONAL = {"lora": LoRA, "guard": Guard}
INTRO = """# Settings

Generated from the config classes by `python docs/write_settings.py`. A key is the same in a recipe, on the command line
(`--ppo.kl.coefficient 0.1`) and in Python (`PPOConfig(kl=KL(coefficient=0.1))`). A blank default is `null`.
"""


def rows_of(parser):
    """Each key's default and help. A mapping that may be null is one argument, whose keys are listed too."""
    rows = {}
    for action in parser._actions:
        default, key = action.default, action.dest
        if key.endswith("help") or type(action).__name__ == "_ActionConfigLoad":
            continue
        rows[key] = ("on" if key.endswith(tuple(OPTIONAL)) else json.dumps(default).strip('"'), action.help)
        if kind := OPTIONAL.get(key.rpartition(".")[2]):
            rows |= {f"{key}.{name}": row for name, row in rows_of_class(kind).items()}
    return rows


def rows_of_class(kind):
    parser = ArgumentParser()
    parser.add_class_arguments(kind)
    rows = rows_of(parser)
    return {each.name: rows[each.name] for each in fields(kind)}


def table(title, rows):
    lines = [f"| `{key}` | {'' if value == 'null' else value} | {words} |" for key, (value, words) in rows.items()]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *lines, ""])


def page():
    sections = defaultdict(dict)
    for key, row in rows_of(add_recipe_arguments(ArgumentParser())).items():
        section, _, rest = key.partition(".")
        sections[section if section in (*CONFIGS, COMPARE) else ""][rest if section in (*CONFIGS, COMPARE) else key] = (
            row
        )
    top, stages = sections.pop(""), [sections[name] for name in CONFIGS]
    common = {
        key: row for key, row in sections["sft"].items() if key not in top and all(key in each for each in stages)
    }
    tables = [table("The whole run", top), table("Any stage", common)]
    for name, rows in sections.items():
        own = {key: row for key, row in rows.items() if key not in top or key == "model"}
        tables.append(table(f"`{name}`", {key: row for key, row in own.items() if common.get(key) != row}))
    tables += [table("A reward or a judge", rows_of_class(Reward)), table("A `data` source", rows_of_class(DataSource))]
    return "\n".join([INTRO, *tables])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
