"""LoRA adapters: new ones and saved ones."""

from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor

from rlhf.config import LoRA
from rlhf.errors import UserError
from rlhf.models.folders import find_file

# An output row this near to another, as a share of the typical row's length, was never trained apart from it.
UNTRAINED_DISTANCE = 0.1


def adapter_weights(name: str) -> dict[str, Tensor]:
    if not (path := find_file(name, "adapter_model.safetensors")):
        raise UserError(f"the adapter {name} has no adapter_model.safetensors; pickled weights are not read.")
    return load_file(path)


def new_adapter(base: Any, settings: LoRA, heads: list[str], end_id: int | None) -> Any:
    """`heads` are a classifier's modules, which train whole. `end_id` is a token that a policy must learn to say."""
    config = LoraConfig(
        task_type="SEQ_CLS" if heads else "CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.targets,
        modules_to_save=heads or None,
        trainable_token_indices=None if end_id is None else _rows_to_train(base, end_id),
    )
    try:
        return _in_fp32(get_peft_model(base, config))
    except ValueError as error:
        raise UserError(f"lora.targets does not suit this model: {error}") from error


def saved_adapter(base: Any, name: str, heads: list[str], new_head: bool) -> Any:
    """The adapter in `name` on `base`. With `new_head`, a policy's adapter may go on as a classifier's."""
    config = PeftConfig.from_pretrained(name)
    config.inference_mode = False
    config.task_type = "SEQ_CLS" if heads else "CAUSAL_LM"
    if heads:
        config.modules_to_save = sorted({*(config.modules_to_save or []), *heads})
        if isinstance(rows := getattr(config, "trainable_token_indices", None), dict):
            modules = [module for module, _ in base.named_modules()]
            config.trainable_token_indices = {k: v for k, v in rows.items() if any(m.endswith(k) for m in modules)}
    model = _in_fp32(get_peft_model(base, config))
    wanted, saved = get_peft_model_state_dict(model, save_embedding_layers=False), adapter_weights(name)
    for key in wanted.keys() - saved.keys():
        if not (new_head and any(f".{head}." in key for head in heads)):
            raise UserError(f"the adapter {name} has no weights for {key}, so they would be random.")
    set_peft_model_state_dict(model, wanted | saved)
    return model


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
