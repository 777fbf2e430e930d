"""LoRA adapters: new ones and saved ones."""

import copy
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from rlhf.config import LoRA
from rlhf.console import say_once
from rlhf.errors import UserError
from rlhf.models.classes import FORMAT_2_WEIGHTS, adapter_weights
from rlhf.models.folders import located
from rlhf.models.targets import default_targets

# An output row this near to another, as a share of the typical row's length, was never trained apart from it.
UNTRAINED_DISTANCE = 0.1


def new_adapter(base: Any, settings: LoRA, heads: list[str], end_id: int | None) -> Any:
    """`heads` are a classifier's modules, which train whole. `end_id` is a token that a policy must learn to say."""
    rule, targets = default_targets(base, settings.experts), settings.targets
    if settings.experts and not (rule.expert_weights or any(".experts." in name for name in rule.layers)):
        raise UserError(f"lora.experts is set, and {base.name_or_path} has no routed experts.")
    if by_rule := targets == "all-linear" and not FORMAT_2_WEIGHTS.get():
        targets = [name for name in rule.layers if not any(f".{head}." in f".{name}." for head in heads)]
        adapted = f"{len(targets)} linear layers" + " and the routed experts" * settings.experts
        say_once(f"LoRA adapts {adapted}." + f" It leaves out {'; '.join(rule.left_out)}." * bool(rule.left_out))
    config = LoraConfig(
        task_type="SEQ_CLS" if heads else "CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=targets,
        target_parameters=rule.expert_weights or None,
        modules_to_save=heads or None,
        trainable_token_indices=None if end_id is None else _rows_to_train(base, end_id),
    )
    try:
        return _adapted(base, config, keep_names=by_rule and bool(rule.left_out))
    except ValueError as error:
        raise UserError(f"lora.targets does not suit this model: {error}") from error


def saved_adapter(base: Any, name: str, heads: list[str], new_head: bool) -> Any:
    """The adapter in `name` on `base`. With `new_head`, a policy's adapter may go on as a classifier's."""
    config, saved = PeftConfig.from_pretrained(**located(name)), adapter_weights(name)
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
    embeddings = fit_embeddings(base, saved)
    model = _adapted(base, config, keep_names=True)
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
    fresh = {key: weight for key, weight in wanted.items() if new_head and any(f".{head}." in key for head in heads)}
    missing = set_peft_model_state_dict(model, fresh | saved).missing_keys
    trained = {key for key, weight in model.named_parameters() if weight.requires_grad}
    for key in sorted(trained.intersection(missing)):
        if (weight := saved.get(key.replace(".default.", "."))) is None:
            raise UserError(f"the adapter {name} has no weights for {key}, so they would be random.")
        model.get_parameter(key).data.copy_(weight)  # peft took Laguna's name for an older one, and renamed it
    model.has_own_embeddings = bool(embeddings - wanted.keys())
    return model


def fit_embeddings(base: Any, saved: dict[str, Tensor]) -> set[str]:
    """The keys of the whole embeddings among an adapter's weights. The base is given as many rows as they have."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    names = [name for name, module in base.named_modules() if module in layers]
    keys = {f"base_model.model.{name}{part}.weight" for name in names for part in ("", ".base_layer")} & saved.keys()
    if keys and (rows := len(saved[min(keys)])) != len(layers[0].weight):
        base.resize_token_embeddings(rows, mean_resizing=False)
    return keys


def _adapted(base: Any, config: Any, *, keep_names: bool) -> Any:
    """peft shortens a long list of targets to endings, and at the next load takes those for the experts' too."""
    names = copy.copy(getattr(config, "target_modules", None))
    model = get_peft_model(base, config)
    if keep_names and isinstance(names, set) and all("." in name for name in names):
        config.target_modules = names
    return _in_fp32(model)


def _in_fp32(model: Any) -> Any:
    """Small updates round away in bf16, and peft leaves a head in its base's precision."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def _rows_to_train(base: Any, end_id: int) -> list[int] | dict[str, list[int]] | None:
    """The end token's rows, if pretraining left them like others': no hidden state could then single it out."""
    inputs, outputs = base.get_input_embeddings(), base.get_output_embeddings()
    rows = outputs.weight.detach()
    distances = torch.cat([(chunk.float() - rows[end_id]).norm(dim=1) for chunk in rows.split(4096)])
    distances[end_id] = torch.inf
    if distances.min() > UNTRAINED_DISTANCE * rows[:: len(rows) // 1024 + 1].float().norm(dim=1).median():
        return None
    if outputs.weight is inputs.weight:
        return [end_id]
    return {name: [end_id] for name, module in base.named_modules() if module in (inputs, outputs)}
