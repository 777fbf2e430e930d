"""A model card from what the run recorded. It is made to be published, so it has no path and quotes no data."""

from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from rlhf.evaluation.stages import RESULTS, TITLES
from rlhf.models.folders import base_of
from rlhf.models.tokenizers import load_tokenizer
from rlhf.stored import lineage

SETTINGS = {"seed", "lora", "learning_rate", "epochs", "batch_size", "iterations", "prompts_per_iteration"}
SETTINGS |= {"samples_per_prompt", "max_new_tokens", "temperature", "kl", "critic"}


def model_card(name: str, notes: dict[str, Any], exported: Any) -> str:
    stages, scores = lineage(name), "calibration" in notes
    starts = [base_of(name), *(stage.settings()["inputs"]["model"] for stage in stages.values())]
    base = next((start for start in starts if "/" in start and not Path(start).is_absolute()), None)
    header = {
        "library_name": "peft" if exported.base else "transformers",
        "pipeline_tag": "text-classification" if scores else "text-generation",
        "tags": ["rlhf", *stages],
    } | ({"base_model": base} if base else {})
    described = [
        {
            "title": TITLES[stage],
            "result": RESULTS[stage].of(stored),
            "settings": yaml.safe_dump(
                {
                    key: value
                    for key, value in stored.settings()["config"].items()
                    if key in SETTINGS and value is not None
                },
                default_flow_style=None,
            ),
        }
        for stage, stored in stages.items()
    ]
    pages = Environment(loader=PackageLoader("rlhf.exporting", "."), undefined=StrictUndefined, trim_blocks=True)
    return pages.get_template("card.md.jinja").render(
        header=yaml.safe_dump(header),
        base=base,
        scores=scores,
        chat=notes["chat"],
        templated=bool(load_tokenizer(name).chat_template),
        stages=described,
        exported=exported,
    )
