"""The model card, built from what the run recorded. It may be published, so it has no local paths or data."""

import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from rlhf.exporting.servers import vllm_refusal
from rlhf.models.classes import classifier_class, language_model_class
from rlhf.models.folders import base_of, identity, is_calibrated, read_adapter_config, read_metadata, split_revision
from rlhf.models.tokenizers import load_encoder, load_tokenizer
from rlhf.rewards.model import origin_of
from rlhf.rollout.policies import REPLY_TOKENS
from rlhf.runs.folder import StageFolder, stages_behind
from rlhf.runs.results import RESULTS, title_of

QUESTION, OPENING = "Where is my parcel?", "Once upon a time"
EXAMPLE_TOKENS = 2048
DATE_TOKENS = 8  # slack for a template that prints the date, whose length varies
FOLDER_DIGEST = "[0-9a-f]{16}"
SETTINGS = {"seed", "lora", "learning_rate", "epochs", "batch_size", "iterations", "prompts_per_iteration"}
SETTINGS |= {"samples_per_prompt", "max_new_tokens", "temperature", "kl", "critic", "estimator", "beta"}
SETTINGS |= {"chat_template_kwargs"}


def _ancestry(name: str) -> dict[str, StageFolder]:
    """The stage that trained this model, and the stages of its run that gave it its initial weights or rewards."""
    stages = stages_behind(name)
    initial = [stage.settings()["inputs"]["model"] for stage in list(stages.values())[-1:]]
    rewards = read_metadata(name).get("rewards", [])
    return {
        kind: stage
        for kind, stage in stages.items()
        if stage.model == Path(name) or identity(str(stage.model)) in initial or origin_of(str(stage.model)) in rewards
    }


def _effective_settings(stage: StageFolder) -> dict[str, Any]:
    """A stage's settings, with the LoRA settings of its saved adapter, which override `lora` if it began from one."""
    config, adapter = stage.settings()["config"], read_adapter_config(str(stage.model))
    if "r" not in adapter:
        return config
    targets = adapter["target_modules"]
    names = targets if isinstance(targets, str) else sorted({name.rpartition(".")[2] for name in targets})
    lora = {"rank": adapter["r"], "alpha": adapter.get("lora_alpha"), "targets": names}
    return config | {"lora": lora | ({"experts": True} if adapter.get("target_parameters") else {})}


def _settings_yaml(stage: StageFolder) -> str:
    shown = {key: value for key, value in _effective_settings(stage).items() if key in SETTINGS and value is not None}
    return yaml.safe_dump(shown, default_flow_style=None)


def hub_ancestors(name: str, is_reward_model: bool = False) -> list[str]:
    """The Hub models that this model was initialised from, in its own stage or an earlier one."""
    stages = [stage for stage in _ancestry(name).values() if stage.kind != "reward" or is_reward_model]
    inputs = [stage.settings()["inputs"] for stage in stages]
    initial = ["@".join(filter(None, [start["model"], start.get("model's commit")])) for start in inputs]
    return [m for m in (base_of(name), *initial) if not (Path(m).is_absolute() or re.fullmatch(FOLDER_DIGEST, m))]


def _example_tokens(name: str, metadata: dict[str, Any]) -> int:
    """The example's max_new_tokens: enough for a chat reply to end by itself. Raw text may never end."""
    trained = metadata.get("sampling", {}).get("max_new_tokens", REPLY_TOKENS)
    encoder = load_encoder(name, 1 << 30)
    prompt = encoder.prompt_ids([{"role": "user", "content": QUESTION}] if metadata["chat"] else OPENING)
    remaining = encoder.max_length - len(prompt) - DATE_TOKENS
    return max(1, min(remaining, max(EXAMPLE_TOKENS, 2 * trained) if metadata["chat"] else trained))


def model_card(name: str, metadata: dict[str, Any], exported: Any) -> str:
    stages, scores = _ancestry(name), is_calibrated(metadata)
    base = next((split_revision(ancestor)[0] for ancestor in hub_ancestors(name, scores)), None)
    header = {
        "library_name": "peft" if exported.base else "transformers",
        "pipeline_tag": "text-classification" if scores else "text-generation",
        "tags": ["rlhf", *stages],
    } | ({"base_model": base} if base else {})
    sections = [
        {"title": title_of(stored), "result": RESULTS[stage].of(stored), "settings": _settings_yaml(stored)}
        for stage, stored in stages.items()
    ]
    templates = Environment(loader=PackageLoader("rlhf.exporting", "."), undefined=StrictUndefined, trim_blocks=True)
    return templates.get_template("card.md.jinja").render(
        header=yaml.safe_dump(header),
        base=base,
        scores=scores,
        chat=metadata["chat"],
        templated=bool(load_tokenizer(name).chat_template),
        stock=not scores or classifier_class(name) is not None,
        auto_class=None if scores else language_model_class(name).__name__,
        question=QUESTION,
        opening=OPENING,
        tokens=None if scores else _example_tokens(name, metadata),
        vllm_refusal=vllm_refusal(name) if exported.base else None,
        stages=sections,
        exported=exported,
    )
