"""Writes the table in models.md from what each family's checks admit: python -m docs.write_families"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from rlhf.models.classes import classifier_class
from rlhf.rollout.samplers import best_sampler
from tests import families, tiny

PAGE = Path(__file__).with_name("models.md")
HEADER = "| Family | Chunked logits | Packing | Shared prefixes | Sampler | Reward model's export |\n"
RULE = "|---" * 6 + "|\n"


def row(name, folder, sampler):
    parts = ["yes" if on else "no" for on in sampler.policy.fast_paths().values()]
    export = "classifier" if classifier_class(folder) else "backbone and head"
    title = f"`{name.removesuffix('-hub')}`" + ", multimodal" * name.endswith("-hub")
    return f"| {title} | {' | '.join(parts)} | {sampler.name.split()[1]} | {export} |\n"


def measured(name):
    with TemporaryDirectory() as folder:
        return row(name, folder, best_sampler(tiny.policy(families.save(name, folder))))


if __name__ == "__main__":
    table = HEADER + RULE + "".join(map(measured, sorted(families.DECODERS)))
    PAGE.write_text(re.sub(r"(?m)^\| Family \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text()))
