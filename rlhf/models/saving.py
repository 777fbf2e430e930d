"""Saving models as plain transformers or peft folders."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel, get_base_model_state_dict

from rlhf.atomic import replacing
from rlhf.errors import UserError
from rlhf.models.folders import (
    ADAPTER_CONFIG,
    FORMAT,
    METADATA_FILE,
    SAFE_LOADING,
    find_file,
    identity,
    pinned,
    reading_model,
    resolve,
    silence_libraries,
    split_revision,
)
from rlhf.models.loading import Loaded
from rlhf.models.tokenizers import load_tokenizer

# Servers and converters need these files, but transformers does not save them. An export copies them from here.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SENTENCEPIECE = "tokenizer.model"
# A Hub name, a model's or a stage's folder, or a loaded transformers or peft model.
type Model = str | os.PathLike | torch.nn.Module


def save_model(loaded: Loaded, tokenizer: Any, folder: Path, **metadata: Any) -> None:
    metadata = {"format": FORMAT, **metadata}
    with silence_libraries():
        if isinstance(loaded.model, PeftModel):
            metadata |= {"base_digest": loaded.base_digest} | ({"quantize": "4bit"} if loaded.quantized else {})
            _save_adapter(loaded.model, folder, loaded.base_name)
            # A loaded adapter does not know its folder, and auto_mapping is the only free field that peft keeps.
            embedded = {"notes": metadata, "chat_template": tokenizer.chat_template}
            update_json(folder / ADAPTER_CONFIG, auto_mapping={"rlhf": embedded})
        else:
            loaded.model.save_pretrained(folder)
            copy_files(loaded.base_name, [SENTENCEPIECE, *PROCESSOR_FILES], folder)
        tokenizer.save_pretrained(folder)
    update_json(folder / METADATA_FILE, **metadata)
    if isinstance(loaded.model, PeftModel) and (base := Path(loaded.base_name)).is_absolute():
        record_base_path(folder, base)


def copy_files(model: str, files: Iterable[str], folder: Path) -> None:
    """Copy whichever of these files the model has."""
    for file in files:
        if path := find_file(model, file):
            shutil.copyfile(path, folder / file)


def record_base_path(adapter: Path, base: Path) -> None:
    """Record the base's folder: as an absolute path for peft, and as a relative one in case the project is moved."""
    update_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=str(base))
    with suppress(ValueError):  # on Windows, there is no relative path to another drive
        relative = os.path.relpath(base, adapter.resolve())
        update_json(adapter / METADATA_FILE, base_nearby=relative, base_identity=identity(str(base)))


def update_json(path: Path, **changes: Any) -> None:
    content = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
    if isinstance(content.get("target_modules"), list):
        content["target_modules"].sort()  # peft writes a set, in an order that differs between processes
    with replacing(path) as temp:
        temp.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _save_adapter(model: Any, folder: Path, base: str) -> None:
    model.save_pretrained(folder, save_embedding_layers=getattr(model, "has_own_embeddings", False))
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
    repository, commit = split_revision(pinned(base))
    update_json(folder / ADAPTER_CONFIG, base_model_name_or_path=repository, revision=commit)


def resolve_or_save(model: Model, tokenizer: Any, inputs: Path) -> str:
    """Return a name or folder from which each role can load `model`. The caller's object is never modified.

    A model whose weights differ from its checkpoint is saved under `inputs`, because an adapter needs a base on disk.
    """
    if isinstance(model, str | os.PathLike):
        return resolve(model)
    is_peft = isinstance(model, PeftModel)
    core: Any = model.get_base_model() if is_peft else model  # type: ignore[operator]
    if not isinstance(core, transformers.PreTrainedModel) or getattr(core, "is_quantized", False):
        raise UserError("a model must be a Hub name, a folder, or an unquantised transformers or peft model.")
    if not (tokenizer or core.name_or_path):
        raise UserError("this model was not loaded from a name or folder, so pass its tokenizer as `tokenizer=`.")
    adapters = getattr(model, "peft_config", {})
    if adapters and list(adapters) != ["default"]:
        raise UserError("a peft model must have one adapter, named default. Save the one you mean and give its folder.")
    embedded = (adapters["default"].auto_mapping or {}).get("rlhf", {}) if adapters else {}
    own_tokenizer = load_tokenizer(tokenizer or core.name_or_path)
    if embedded and not tokenizer:
        own_tokenizer.chat_template = embedded["chat_template"]
    weights = get_base_model_state_dict(model) if is_peft else core.state_dict()
    if _matches_checkpoint(core, weights):
        base = resolve(core.name_or_path)
    else:
        # If transformers itself loaded an adapter, this saves that adapter.
        metadata = {} if is_peft else embedded.get("notes", {})
        base = _save_input(partial(core.save_pretrained, state_dict=weights), own_tokenizer, metadata, inputs)
    if not is_peft:
        return base
    return _save_input(partial(_save_adapter, model, base=base), own_tokenizer, embedded.get("notes", {}), inputs)


def _matches_checkpoint(core: Any, weights: dict[str, torch.Tensor]) -> bool:
    if not core.name_or_path or getattr(core, "_hf_peft_config_loaded", False):
        return False
    try:
        with reading_model(core.name_or_path):
            saved = type(core).from_pretrained(core.name_or_path, dtype=core.dtype, **SAFE_LOADING).state_dict()
    except UserError:
        return False
    return saved.keys() == weights.keys() and all(torch.equal(saved[key], weights[key].cpu()) for key in saved)


def _save_input(save: Any, tokenizer: Any, metadata: dict[str, Any], inputs: Path) -> str:
    """Save to a folder named by its content's digest, so that every process and every rerun gets the same path."""
    try:
        inputs.mkdir(parents=True, exist_ok=True)
        temp = Path(tempfile.mkdtemp(dir=inputs))
    except OSError as error:
        raise UserError(f"cannot write to {inputs.parent}: {error.strerror}.") from error
    with silence_libraries():
        save(temp)
        tokenizer.save_pretrained(temp)
    if metadata:
        update_json(temp / METADATA_FILE, **metadata)
    folder = inputs / identity(str(temp))
    try:
        temp.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        shutil.rmtree(temp)
    return str(folder.resolve())
