"""A model's parameter counts, from its config alone."""

from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists

from rlhf.config import LoRA
from rlhf.models.classes import empty_backbone, widest_layer_config
from rlhf.models.folders import base_of, read_adapter_config, read_config
from rlhf.models.quantized import linear_layers
from rlhf.models.targets import default_targets


@dataclass(frozen=True)
class ModelShape:
    base: str
    config: Any
    backbone: int  # parameters without an output layer
    linear: dict[str, tuple[int, int]]  # the weight shapes of the backbone's linear layers, which 4 bits can quantise
    saved_lora: LoRA | None  # if the model is an adapter
    default_layers: set[str]  # the layers that all-linear targets
    expert_dims: int  # LoRA parameters on the routed experts, per unit of rank

    @classmethod
    def of(cls, name: str) -> "ModelShape":
        config, adapter = read_config(name), read_adapter_config(name)
        model = empty_backbone(name)
        default_layers = {f"{model.base_model_prefix}.{key}" for key in default_targets(model, experts=False).layers}
        stacks = [model.get_parameter(key).shape for key in default_targets(model, experts=True).expert_weights]
        linear = {key: tuple(layer.weight.shape) for key, layer in linear_layers(model)}
        expert_dims = sum(experts * (rows + columns) for experts, rows, columns in stacks)
        lora = None
        if "r" in adapter:
            lora = LoRA(adapter["r"], targets=adapter["target_modules"], experts=bool(adapter.get("target_parameters")))
        return cls(
            base_of(name),
            widest_layer_config(config),
            model.num_parameters(),
            linear,
            lora,
            default_layers,
            expert_dims,
        )

    @property
    def linear_parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.linear.values())

    @property
    def lm_head_parameters(self) -> int:
        return self.config.vocab_size * self.config.hidden_size

    def parameters(self, lm_head: bool) -> int:
        untied = lm_head and not getattr(self.config, "tie_word_embeddings", False)
        return self.backbone + self.lm_head_parameters * untied

    def lora_parameters(self, lora: LoRA) -> int:
        """A stage that starts from an adapter keeps that adapter's rank and targets."""
        lora = self.saved_lora or lora
        targets = LoraConfig(target_modules=lora.targets)
        chosen = (
            dims
            for key, dims in self.linear.items()
            if (
                key in self.default_layers if lora.targets == "all-linear" else check_target_module_exists(targets, key)
            )
        )
        return lora.rank * (sum(map(sum, chosen)) + lora.experts * self.expert_dims)
