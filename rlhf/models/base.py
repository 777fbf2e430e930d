"""Loading a base model's weights, optionally in 4 bits, and computing the digest that identifies them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from rlhf.allocator import release_freed_memory
from rlhf.errors import UserError
from rlhf.models.folders import SAFE_LOADING, find_file, pinned, read_config, read_json, reading_model, split_revision
from rlhf.models.quantized import (
    Linear4bit,
    StreamingQuantizationConfig,
    extract_4bit_layers,
    is_placeholder,
    shared_4bit_layer,
)

STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class BaseModel:
    name: str  # pinned to a commit, for a Hub model
    core: Any  # the transformers model, on the CPU
    missing: list[str]  # weights that the checkpoint lacks
    digest: str
    quantized: Mapping[nn.Module, Linear4bit]  # each layer whose weight is a placeholder, and its 4-bit replacement


def load_base_model(
    model_class: Any, name: str, dtype: torch.dtype, quantize_on: torch.device | None, **options: Any
) -> BaseModel:
    """Load with a transformers auto class. With `quantize_on`, each linear layer is quantised there as it is read."""
    repository, revision = split_revision(name)
    samples: dict[str, bytes] = {}
    quantized: dict[nn.Module, Linear4bit] = {}
    failures: list[RuntimeError] = []

    def quantize(key: str, layer: nn.Module, weight: Tensor) -> None:
        assert quantize_on
        samples[key] = _sample(weight)
        try:
            quantized[layer] = shared_4bit_layer((repository, key, samples[key]), layer, weight, quantize_on, dtype)
        except RuntimeError as error:  # transformers would hide the cause, which may be that the GPU is out of memory
            failures.append(error)
        release_freed_memory()

    with reading_model(name):
        # The digest and the 4-bit weights come from bf16-rounded values, so do not round to fp16 before them.
        options |= {"dtype": _stored_dtype(name) if dtype == torch.float16 else dtype, "output_loading_info": True}
        if quantize_on:
            config = read_config(name)
            config.num_labels = options.pop("num_labels", config.num_labels)
            with torch.device("meta"):  # an auto class takes no `state_dict`, so find the class that it would choose
                empty = model_class.from_config(config, trust_remote_code=False)
            model_class = type(empty)
            options |= {
                "config": empty.config,
                "state_dict": stored_tensors(name),
                "quantization_config": StreamingQuantizationConfig(quantize),
            }
        options |= _trainable_options(read_config(name))
        if "config" in options and "num_labels" in options:
            options["config"].num_labels = options.pop("num_labels")
        core, loading_info = model_class.from_pretrained(
            None if quantize_on else repository, revision=revision, **SAFE_LOADING, **options
        )
    if failures:
        raise failures[0]
    core.name_or_path = core.config.name_or_path = repository
    missing = sorted({*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])})
    digest = hashlib.sha256()
    for key, weight in core.base_model.named_parameters(core.base_model_prefix):
        if weight.ndim > 1 and key not in missing:
            digest.update(samples.get(key) or _sample(weight))
    if core.base_model is core:  # as in Llama 4's text class, which keeps the multimodal class's prefix
        core.base_model_prefix = next((key for key, child in core.named_children() if hasattr(child, "config")), "")
    if getattr(getattr(core.config, "quantization_config", None), "load_in_4bit", False):
        quantized = extract_4bit_layers(core, dtype)
    for weight in core.parameters() if dtype == torch.float16 else []:
        weight.data = weight.data if is_placeholder(weight) else weight.data.half()
    return BaseModel(pinned(name), core, missing, digest.hexdigest()[:16], quantized)


def _trainable_options(config: Any) -> dict[str, Any]:
    """Options to load a pre-quantised checkpoint for training. FP8 and MXFP4 kernels have no backward pass."""
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") in ("fp8", "mxfp4"):
        config.quantization_config = stored | {"dequantize": True}
        return {"config": config}
    if stored.get("quant_method") == "bitsandbytes" and not stored.get("load_in_4bit"):
        raise UserError(f"{config.name_or_path} is stored in 8 bits. Give the plain model, with `quantize: 4bit`.")
    return {"device_map": "cpu"} if stored.get("quant_method") == "bitsandbytes" else {}


def _sample(weight: Tensor) -> bytes:
    """A sample of the values for the digest, rounded to bf16 so that it does not depend on the loading precision."""
    return weight.detach().flatten()[:: weight.numel() // 251 + 1].bfloat16().float().numpy().tobytes()


def stored_tensors(name: str) -> dict[str, Any]:
    """Lazy slices of the checkpoint's tensors. They use pread, because a memory-mapped file would stay resident."""
    shards = set(read_json(name, "model.safetensors.index.json").get("weight_map", {}).values())
    paths = [find_file(name, shard) for shard in sorted(shards or ["model.safetensors"])]
    if None in paths:
        raise OSError("a file of its weights is missing.")
    files = [safe_open(path, "pt", backend="pread") for path in paths]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def _stored_dtype(name: str) -> torch.dtype:
    """The dtype that represents all of the checkpoint's matrices exactly."""
    stored = {tensor.get_dtype() for tensor in stored_tensors(name).values() if len(tensor.get_shape()) == 2}
    return STORED_DTYPES.get(stored.pop(), torch.float32) if len(stored) == 1 else torch.float32
