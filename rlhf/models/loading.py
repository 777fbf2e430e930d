"""Loading a policy or a classifier, either frozen or for training.

Each role (policy, reference, reward model, critic) is a separate model with at most one adapter. Equal frozen tensors
share memory, so under LoRA all four hold one copy of the base weights, and no adapter is ever switched.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.config import SharedConfig
from rlhf.console import say
from rlhf.errors import UserError
from rlhf.models.adapters import add_lora_adapter, load_adapter
from rlhf.models.base import BaseModel, load_base_model, stored_tensors
from rlhf.models.classes import FORMAT_2_WEIGHTS, adapter_weights, classifier_class, language_model_class, text_decoder
from rlhf.models.folders import base_of, cached_commits, read_adapter_config, read_config, read_metadata, reading_model
from rlhf.models.layers import fuse_layers
from rlhf.models.preflight import check_is_language_model
from rlhf.models.quantized import fake_quantize, import_bnb_safely, install_4bit_layers, quantize

# All live frozen tensors, by model and parameter name. Each is kept, because any may be freed before the others.
_frozen_tensors: dict[tuple, WeakValueDictionary[int, nn.Parameter]] = defaultdict(WeakValueDictionary)


@dataclass(frozen=True)
class Loaded:
    model: Any  # what is saved: a peft model, or `core` itself
    core: Any  # the transformers model, with any adapter inside its layers
    base_name: str
    base_digest: str
    quantized: bool


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    quantize: bool = False  # an adapter that was trained on a 4-bit base is always loaded on one


def load_policy(name: str, where: Placement, train: SharedConfig | None = None, end_id: int | None = None) -> Loaded:
    """Load a causal language model. It is frozen unless `train` gives the training settings."""
    check_is_language_model(name)
    base = _load_base(language_model_class(name), name, where, train)
    core, missing = base.core, base.missing
    if missing:
        raise UserError(f"{name} is not a causal language model: it has no weights for {', '.join(missing[:3])}.")
    if getattr(core.config, "is_decoder", None) is False and hasattr(core.config, "type_vocab_size"):
        raise UserError(f"{name} is an encoder: it can be a reward model, but it cannot generate replies.")
    return _prepare(name, base, [], where, train, end_id)


def load_classifier(name: str, where: Placement, train: SharedConfig | None = None) -> Loaded:
    """Load a sequence classifier. For training it has one output, and gets a new head if it lacks one."""
    frozen_full_model = base_of(name) == name and not train
    outputs = 1 if train else classifier_outputs(name)
    if frozen_full_model:
        where = replace(where, quantize=False)  # so that it scores as it does under plain transformers
    if model_class := classifier_class(name):
        keep_head = frozen_full_model and outputs == read_config(name).num_labels  # and with it the label names
        options = {} if keep_head else {"num_labels": outputs, "ignore_mismatched_sizes": True}
        base = _load_base(model_class, name, where, train, **options)
    else:
        base = _with_score_head(_load_base(language_model_class(name), name, where, train), base_of(name), outputs)
    core, missing = base.core, base.missing
    if frozen_full_model and missing:
        raise UserError(
            f"{name} is not a reward model or classifier: it has no weights for {', '.join(missing[:3])}, "
            "so its scores would be random. Train one with `rlhf reward`."
        )
    for layer in output_layers(core):
        layer.float()
    if "score.weight" in missing:
        nn.init.zeros_(core.score.weight)
    heads = {key for key, child in core.named_children() if child is not core.base_model and list(child.parameters())}
    heads |= {key.rpartition(".")[0] for key in missing if key.partition(".")[0] not in heads}
    return _prepare(name, base, sorted(heads), where, train, None)


def _with_score_head(base: BaseModel, name: str, outputs: int) -> BaseModel:
    """Replace a language model's LM head with a `score` head, named as in transformers' classifiers."""
    core, stored = base.core, stored_tensors(name).get("score.weight")
    output_layer = next(key for key, module in core.named_modules() if module is core.get_output_embeddings())
    core.score = nn.Linear(core.get_output_embeddings().in_features, outputs, bias=False)
    core.set_output_embeddings(nn.Identity())
    core.all_tied_weights_keys, core._tied_weights_keys = {}, None
    missing = [key for key in base.missing if not key.startswith(output_layer)]
    if stored is None or stored.get_shape()[0] != outputs:
        return replace(base, missing=[*missing, "score.weight"])
    core.score.weight.data = stored[:].float()
    return replace(base, missing=missing)


def output_layers(classifier: Any) -> list[nn.Module]:
    """A classifier's output layers, which run in fp32."""
    return [getattr(classifier, name) for name in ("score", "classifier") if hasattr(classifier, name)]


def classifier_outputs(name: str) -> int:
    """A classifier's number of outputs. A language model is refused, because it would load with a random head."""
    if base_of(name) == name:
        config = read_config(name)
        if config.architectures and not any(cls.endswith("SequenceClassification") for cls in config.architectures):
            if head := stored_tensors(name).get("score.weight"):  # saved by us, or by a toolkit with its own class
                return head.get_shape()[0]
            raise UserError(
                f"{name} is a {config.architectures[0]}, not a reward model or classifier, so its scores would be "
                "random. Train one with `rlhf reward`."
            )
        return config.num_labels
    endings = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")
    for key, weight in adapter_weights(name).items():
        if key.endswith(endings):
            return len(weight)
    raise UserError(f"the adapter {name} has no score head, so it is no reward model. Train one with `rlhf reward`.")


def _is_quantized(name: str, where: Placement) -> bool:
    asked = where.quantize or bool(read_metadata(name).get("quantize"))
    return asked and not _is_stored_in_4_bits(name)


def _is_stored_in_4_bits(name: str) -> bool:
    return bool((getattr(read_config(name), "quantization_config", None) or {}).get("load_in_4bit"))


def _load_base(model_class: Any, name: str, where: Placement, train: SharedConfig | None, **options: Any) -> BaseModel:
    import_bnb_safely()
    full_finetuning = bool(train and not train.lora)
    # PiSSA and similar methods rewrite the base weights when the adapter is added, so quantise only after that.
    rewrites_base = read_adapter_config(name).get("init_lora_weights", True) not in (True, False, "gaussian")
    prequantized = hasattr(read_config(name), "quantization_config")
    quantize_on_load = _is_quantized(name, where) and not (full_finetuning or rewrites_base or prequantized)
    dtype, device = torch.float32 if full_finetuning else where.dtype, where.device if quantize_on_load else None
    base = load_base_model(model_class, base_of(name), dtype, device, **options)
    # An adapter that names no base commit still records a digest, which may match an older revision in the cache.
    digest = read_metadata(name).get("base_digest", base.digest) if base_of(name) != name else base.digest
    for other in cached_commits(base_of(name)) if digest != base.digest else []:
        with suppress(UserError):
            if (older := load_base_model(model_class, other, dtype, device, **options)).digest == digest:
                return older
    return base


def _prepare(
    name: str, base: BaseModel, heads: list[str], where: Placement, train: SharedConfig | None, end_id: int | None
) -> Loaded:
    model = core = base.core
    quantized = _is_quantized(name, where)
    stored = base.quantized if _is_stored_in_4_bits(name) else {}
    if train and not train.lora:
        if quantized:
            fake_quantize(core)
        for layer, layer_4bit in stored.items():
            layer_4bit.dequantize_into(layer)
        quantized, stored = False, {}
    with reading_model(name):
        if base_of(name) != name:
            if read_metadata(name).get("base_digest", base.digest) != base.digest:
                raise UserError(f"the adapter {name} was trained on other weights than those now in {base_of(name)}.")
            model = load_adapter(core, name, heads, new_head=train is not None)
            if train and not train.lora:
                model = core = model.merge_and_unload().requires_grad_(True)
            elif train and train.lora and (rank := getattr(model.peft_config["default"], "r", 0)) != train.lora.rank:
                say(f"The adapter {name} keeps its own rank, {rank}; `lora` applies only to a new one.", "yellow")
        elif train and train.lora:
            model = add_lora_adapter(core, train.lora, heads, end_id)
    if not train:
        model.requires_grad_(False)
    elif not train.lora:
        _unfreeze_text_decoder(core)
    install_4bit_layers(core, stored, base.digest, where.device, where.dtype)
    if quantized:
        quantize(core, base.quantized, base.digest, where.device, where.dtype)
    _move_to_device(core, where.device)
    fuse_layers(core)
    # Always in eval mode: with dropout, two forward passes of the same weights would give different log-probabilities.
    model.eval()
    if train and train.activation_checkpointing:
        # transformers' gradient checkpointing works only in train mode, which would turn dropout back on.
        for layer in decoder_layers(core, "activation_checkpointing"):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    return Loaded(model, core, base.name, base.digest, quantized)


def _unfreeze_text_decoder(core: Any) -> None:
    """Train all weights except the vision and audio towers, which get no gradient and would only decay."""
    core.requires_grad_(True)
    if not FORMAT_2_WEIGHTS.get():
        core.base_model.requires_grad_(False)
        text_decoder(core).requires_grad_(True)


def _move_to_device(core: Any, device: torch.device) -> None:
    """Move to the device one tensor at a time. A frozen tensor shares memory with any equal one already there."""
    names = defaultdict(list)  # a tied weight has several names
    for key, parameter in core.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(key)
    for keys in names.values():
        parameter = core.get_parameter(keys[0])
        moved = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        if not moved.requires_grad:
            live = _frozen_tensors[core.name_or_path, keys[0].replace(".base_layer", ""), moved.dtype, moved.device]
            equal = (other for other in list(live.values()) if not other.requires_grad and torch.equal(other, moved))
            moved = nn.Parameter(next(equal, moved).detach(), requires_grad=False)
            live[id(moved)] = moved
        for owner, _, attribute in (key.rpartition(".") for key in keys):
            core.get_submodule(owner).register_parameter(attribute, moved)
    for module in core.modules():
        for attribute, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, attribute, buffer.to(device))


def decoder_layers(core: Any, needed_for: str) -> list[nn.Module]:
    layers: list[Any] = [m for m in text_decoder(core).modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(f"{core.name_or_path} does not support {needed_for}: it has no GradientCheckpointingLayer.")
    return layers
