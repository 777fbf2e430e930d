"""Choosing the transformers class that loads a checkpoint, and finding a model's text decoder."""

from contextvars import ContextVar
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from rlhf.errors import UserError
from rlhf.models.folders import base_of, find_file, read_config, reading_model

# True while resuming a stage that was begun under settings format 2. Its checkpoints list weights by position,
# so the same weights must train: those of AutoModelForCausalLM, with peft's own meaning of all-linear.
FORMAT_2_WEIGHTS = ContextVar("FORMAT_2_WEIGHTS", default=False)


def adapter_weights(name: str) -> dict[str, Tensor]:
    if not (path := find_file(name, "adapter_model.safetensors")):
        raise UserError(f"the adapter {name} has no adapter_model.safetensors; pickled weights are not read.")
    return load_file(path)


def language_model_class(name: str) -> Any:
    """The class that the checkpoint was published as, so that adapters and exports use the same weight names."""
    config = read_config(name)
    multimodal = type(config) in AutoModelForImageTextToText._model_mapping and not config.is_encoder_decoder
    if multimodal and not _uses_text_only_class(name, config):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _uses_text_only_class(name: str, config: Any) -> bool:
    """Whether a multimodal checkpoint, or its adapter, uses the text-only class that AutoModelForCausalLM gives."""
    text_class = AutoModelForCausalLM._model_mapping.get(type(config), None)
    if text_class is None or text_class.config_class is type(config):
        return False
    if base_of(name) == name:
        return FORMAT_2_WEIGHTS.get() or config.architectures == [text_class.__name__]
    return not any(".language_model." in key or ".text_model." in key for key in adapter_weights(name))


def classifier_class(name: str) -> Any:
    """AutoModelForSequenceClassification, or None if transformers has no classifier for this backbone."""
    config = read_config(name)
    if type(config) not in AutoModelForSequenceClassification._model_mapping:
        return None
    on_text_class = base_of(name) != name and _uses_text_only_class(name, config)
    return None if on_text_class else AutoModelForSequenceClassification


def empty_backbone(name: str) -> Any:
    """The backbone on the meta device: its modules and shapes, without weights."""
    with reading_model(name), torch.device("meta"):
        return AutoModel.from_config(read_config(name), trust_remote_code=False)


def text_decoder(model: Any) -> Any:
    """The backbone, or its text decoder if it is multimodal."""
    multimodal = model.config.get_text_config() is not model.config
    return model.base_model.get_decoder() if multimodal else model.base_model


def widest_layer_config(config: Any) -> Any:
    """The text config. If layers differ, as in Gemma 4, the config of the layer with the largest attention heads."""
    text = config.get_text_config()
    if not getattr(text, "is_heterogeneous", False):
        return text
    return max(text.per_layer_config, key=lambda layer: getattr(layer, "head_dim", 0) or 0)
