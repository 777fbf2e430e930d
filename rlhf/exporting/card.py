"""A model card from what the run recorded. It is made to be published, so it has no path and quotes no data."""

import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from rlhf.exporting.servers import vllm_refusal
from rlhf.models.classes import classifier_class, language_model_class
from rlhf.models.folders import ADAPTER_CONFIG, base_of, identity, is_calibrated, read_json, read_notes, split_revision
from rlhf.models.tokenizers import load_encoder, load_tokenizer
from rlhf.rewards.model import origin_of
from rlhf.rollout.policies import REPLY_TOKENS
from rlhf.runs.folder import StageFolder, stages_behind
from rlhf.runs.results import RESULTS, title_of

QUESTION, OPENING = "Where is my parcel?", "Once upon a time"
EXAMPLE_TOKENS = 2048
DATE_TOKENS = 8  # a template that prints the date grows on some days
FOLDER_DIGEST = "[0-9a-f]{16}"
SETTINGS = {"seed", "lora", "learning_rate", "epochs", "batch_size", "iterations", "prompts_per_iteration"}
SETTINGS |= {"samples_per_prompt", "max_new_tokens", "temperature", "kl", "critic", "estimator", "beta"}
SETTINGS |= {"chat_template_kwargs"}


def _ancestry(name: str) -> dict[str, StageFolder]:
    """The model's own stage, and those of its run that it started from or was rewarded by."""
    stages = stages_behind(name)
    starts = [stage.settings()["inputs"]["model"] for stage in list(stages.values())[-1:]]
    rewards = read_notes(name).get("rewards", [])
    return {
        kind: stage
        for kind, stage in stages.items()
        if stage.model == Path(name) or identity(str(stage.model)) in starts or origin_of(str(stage.model)) in rewards
    }


def _as_trained(stage: StageFolder) -> dict[str, Any]:
    """Its settings. A stage that began from an adapter went on in that one's shape, whatever `lora` said."""
    config, adapter = stage.settings()["config"], read_json(str(stage.model), ADAPTER_CONFIG)
    if "r" not in adapter:
        return config
    targets = adapter["target_modules"]
    names = targets if isinstance(targets, str) else sorted({name.rpartition(".")[2] for name in targets})
    lora = {"rank": adapter["r"], "alpha": adapter.get("lora_alpha"), "targets": names}
    return config | {"lora": lora | ({"experts": True} if adapter.get("target_parameters") else {})}


def published_starts(name: str, scores: bool = False) -> list[str]:
    """The Hub models that this one was trained from, in its own stage or an earlier one."""
    stages = [stage for stage in _ancestry(name).values() if stage.kind != "reward" or scores]
    inputs = [stage.settings()["inputs"] for stage in stages]
    starts = [base_of(name), *("@".join(filter(None, [each["model"], each.get("model's commit")])) for each in inputs)]
    return [each for each in starts if not (Path(each).is_absolute() or re.fullmatch(FOLDER_DIGEST, each))]


def _example_tokens(name: str, notes: dict[str, Any]) -> int:
    """The example's max_new_tokens: ample for a chat reply to end by itself. Raw text may never end."""
    trained = notes.get("sampling", {}).get("max_new_tokens", REPLY_TOKENS)
    encoder = load_encoder(name, 1 << 30)
    prompt = encoder.prompt_ids([{"role": "user", "content": QUESTION}] if notes["chat"] else OPENING)
    room = encoder.max_length - len(prompt) - DATE_TOKENS
    return max(1, min(room, max(EXAMPLE_TOKENS, 2 * trained) if notes["chat"] else trained))


def model_card(name: str, notes: dict[str, Any], exported: Any) -> str:
    stages, scores = _ancestry(name), is_calibrated(notes)
    base = next((split_revision(each)[0] for each in published_starts(name, scores)), None)
    header = {
        "library_name": "peft" if exported.base else "transformers",
        "pipeline_tag": "text-classification" if scores else "text-generation",
        "tags": ["rlhf", *stages],
    } | ({"base_model": base} if base else {})
    described = [
        {
            "title": title_of(stored),
            "result": RESULTS[stage].of(stored),
            "settings": yaml.safe_dump(
                {key: value for key, value in _as_trained(stored).items() if key in SETTINGS and value is not None},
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
        stock=not scores or classifier_class(name) is not None,
        auto_class=None if scores else language_model_class(name).__name__,
        question=QUESTION,
        opening=OPENING,
        tokens=None if scores else _example_tokens(name, notes),
        vllm_refusal=vllm_refusal(name) if exported.base else None,
        stages=described,
        exported=exported,
    )
