"""What vLLM and llama.cpp need from an export, beyond what transformers needs."""

from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.models.classes import adapter_weights
from rlhf.models.folders import find_file, read_adapter_config
from rlhf.models.saving import SENTENCEPIECE, copy_files
from rlhf.models.tokenizers import load_tokenizer

ADDED_TOKENS = "added_tokens.json"


def copy_sentencepiece(sources: list[str], tokenizer: Any, folder: Path) -> None:
    """Copy tokenizer.model, which llama.cpp's converter needs for some families and transformers no longer saves.

    It comes from the first of `sources` that has the file, and whose tokens have the same ids in `tokenizer`.
    """
    for source in dict.fromkeys(sources):
        try:
            vocabulary = load_tokenizer(source).get_vocab() if find_file(source, SENTENCEPIECE) else None
        except UserError:  # an ancestor that the weights no longer depend on may be unavailable
            continue
        if vocabulary and vocabulary.items() <= tokenizer.get_vocab().items():
            missing = [file for file in (SENTENCEPIECE, ADDED_TOKENS) if not (folder / file).exists()]
            copy_files(source, missing, folder)
            return


def vllm_refusal(adapter: str) -> str | None:
    """The reason why vLLM would refuse this adapter, or None if it would load it."""
    config = read_adapter_config(adapter)
    if config.get("trainable_token_indices"):
        return "it has trained token rows"
    if config.get("use_dora"):
        return "it is a DoRA adapter"
    if config.get("modules_to_save") or any(".lora_" not in key for key in adapter_weights(adapter)):
        return "it has full weights besides its LoRA matrices"
    return None
