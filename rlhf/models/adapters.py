"""Creating LoRA adapters, and loading saved ones."""

import copy
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from rlhf.config import LoRA
from rlhf.console import say_once
from rlhf.errors import UserError
from rlhf.models.classes import FORMAT_2_WEIGHTS, adapter_weights
from rlhf.models.folders import pretrained_args
from rlhf.models.targets import default_targets

# An LM head row counts as untrained if it is this close to another, as a fraction of the median row norm.
UNTRAINED_DISTANCE = 0.1


def add_lora_adapter(base: Any, settings: LoRA, heads: list[str], end_id: int | None) -> Any:
    """Add a LoRA adapter. A classifier's `heads` train in full. `end_id` is the end token that a policy must learn."""
    defaults, targets = default_targets(base, settings.experts), settings.targets
    if settings.experts and not (defaults.expert_weights or any(".experts." in name for name in defaults.layers)):
        raise UserError(f"lora.experts is set, and {base.name_or_path} has no routed experts.")
    if use_defaults := targets == "all-linear" and not FORMAT_2_WEIGHTS.get():
        targets = [name for name in defaults.layers if not any(f".{head}." in f".{name}." for head in heads)]
        adapted = f"{len(targets)} linear layers" + " and the routed experts" * settings.experts
        say_once(
            f"LoRA adapts {adapted}." + f" It leaves out {'; '.join(defaults.left_out)}." * bool(defaults.left_out)
        )
    config = LoraConfig(
        task_type="SEQ_CLS" if heads else "CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=targets,
        target_parameters=defaults.expert_weights or None,
        modules_to_save=heads or None,
        trainable_token_indices=None if end_id is None else _untrained_end_rows(base, end_id),
    )
    try:
        return _to_peft_model(base, config, keep_names=use_defaults and bool(defaults.left_out))
    except ValueError as error:
        raise UserError(f"lora.targets does not match this model: {error}") from error


def load_adapter(base: Any, name: str, heads: list[str], new_head: bool) -> Any:
    """Load the adapter `name` onto `base`. With `new_head`, a policy's adapter can initialise a classifier's."""
    config, saved = PeftConfig.from_pretrained(**pretrained_args(name)), adapter_weights(name)
    config.inference_mode = False
    config.task_type = "SEQ_CLS" if heads else "CAUSAL_LM"
    if new_head and vars(config).get("lora_dropout"):
        say_once(f"The adapter's lora_dropout of {config.lora_dropout} is ignored: every stage trains without dropout.")
        config.lora_dropout = 0.0
    if heads:
        config.modules_to_save = sorted({*(config.modules_to_save or []), *heads})
        if isinstance(rows := getattr(config, "trainable_token_indices", None), dict):
            modules = [module for module, layer in base.named_modules() if not isinstance(layer, torch.nn.Identity)]
            config.trainable_token_indices = {k: v for k, v in rows.items() if any(m.endswith(k) for m in modules)}
    embeddings = resize_embeddings(base, saved)
    model = _to_peft_model(base, config, keep_names=True)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    fresh = {key: weight for key, weight in expected.items() if new_head and any(f".{head}." in key for head in heads)}
    missing = set_peft_model_state_dict(model, fresh | saved).missing_keys
    trained = {key for key, weight in model.named_parameters() if weight.requires_grad}
    for key in sorted(trained.intersection(missing)):
        if (weight := saved.get(key.replace(".default.", "."))) is None:
            raise UserError(f"the adapter {name} has no weights for {key}, so they would be random.")
        model.get_parameter(key).data.copy_(weight)  # peft mistakes Laguna's key for a legacy one, and renames it
    model.has_own_embeddings = bool(embeddings - expected.keys())
    return model


def resize_embeddings(base: Any, saved: dict[str, Tensor]) -> set[str]:
    """Resize the base's embeddings to match any full embedding matrices in an adapter, and return their keys."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    names = [name for name, module in base.named_modules() if module in layers]
    keys = {f"base_model.model.{name}{part}.weight" for name in names for part in ("", ".base_layer")} & saved.keys()
    if keys and (rows := len(saved[min(keys)])) != len(layers[0].weight):
        base.resize_token_embeddings(rows, mean_resizing=False)
    return keys


def _to_peft_model(base: Any, config: Any, *, keep_names: bool) -> Any:
    """`keep_names` undoes peft's shortening of targets to suffixes, which would also match experts at the next load."""
    names = copy.copy(getattr(config, "target_modules", None))
    model = get_peft_model(base, config)
    if keep_names and isinstance(names, set) and all("." in name for name in names):
        config.target_modules = names
    # Small updates would round away in bf16, and peft leaves a head in its base's precision.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def _untrained_end_rows(base: Any, end_id: int) -> list[int] | dict[str, list[int]] | None:
    """The end token's embedding rows, if pretraining left them so close to others that LoRA could never predict it."""
    inputs, outputs = base.get_input_embeddings(), base.get_output_embeddings()
    rows = outputs.weight.detach()
    distances = torch.cat([(chunk.float() - rows[end_id]).norm(dim=1) for chunk in rows.split(4096)])
    distances[end_id] = torch.inf
    if distances.min() > UNTRAINED_DISTANCE * rows[:: len(rows) // 1024 + 1].float().norm(dim=1).median():
        return None
    if outputs.weight is inputs.weight:
        return [end_id]
    return {name: [end_id] for name, module in base.named_modules() if module in (inputs, outputs)}
