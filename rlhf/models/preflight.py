"""Checks on a model that need no weights, so that mistakes are reported before any stage has trained."""

import re

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists

from rlhf.config import LoRA
from rlhf.errors import UserError
from rlhf.models.classes import empty_backbone
from rlhf.models.folders import base_of, find_file, is_calibrated, read_adapter_config, read_config, read_metadata


def check_weights(name: str) -> None:
    base = base_of(name)
    read_config(name)
    if "num_virtual_tokens" in (adapter := read_adapter_config(name)):
        method = adapter["peft_type"]
        raise UserError(f"{name} is a {method} adapter, whose virtual tokens are not supported. Use LoRA.")
    if not (find_file(base, "model.safetensors.index.json") or find_file(base, "model.safetensors")):
        raise UserError(f"{base} has no safetensors weights; pickled weights are not read.")


def is_classifier(name: str) -> bool:
    by_class = any(cls.endswith("SequenceClassification") for cls in read_config(name).architectures or [])
    return by_class or read_adapter_config(name).get("task_type") == "SEQ_CLS" or is_calibrated(read_metadata(name))


def check_is_language_model(name: str) -> None:
    if is_classifier(name):
        raise UserError(f"{name} is a reward model or classifier, and a language model is needed here.")


def check_targets(name: str, lora: LoRA | None) -> None:
    if lora is None or lora.targets == "all-linear":
        return
    backbone = empty_backbone(name)
    modules = [module for module, _ in backbone.named_modules(prefix=backbone.base_model_prefix)]
    config = LoraConfig(target_modules=lora.targets)
    try:
        matches = any(check_target_module_exists(config, module) for module in modules)
    except re.error as error:
        raise UserError(f"lora.targets is not a regular expression: {error}.") from error
    if not matches:
        raise UserError(f"lora.targets names no layer of {name}. Give all-linear, or a list such as [q_proj, v_proj].")
