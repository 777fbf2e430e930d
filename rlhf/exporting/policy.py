"""A policy for export: its weights, and the settings that make `generate` sample as it was trained to."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from rlhf.config import SharedConfig
from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.records import Prompt, Reply
from rlhf.data.template_edits import with_end_token, without_date
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.exporting.card import published_starts
from rlhf.exporting.servers import copy_sentencepiece
from rlhf.models.adapters import fit_embeddings
from rlhf.models.classes import adapter_weights, language_model_class
from rlhf.models.folders import (
    ADAPTER_CONFIG,
    ADAPTER_NOTES,
    SAFE_LOADING,
    base_of,
    find_file,
    located,
    read_notes,
    split_revision,
)
from rlhf.models.loading import Placement, load_policy
from rlhf.models.saving import PROCESSOR_FILES, update_json
from rlhf.models.tokenizers import load_encoder


class PolicyExport:
    unit = "log-probability"

    def __init__(self, name: str, probes: list[tuple[Prompt, str]]) -> None:
        self.name, self.notes, self.probes = name, read_notes(name), probes
        self.chat = self.notes.get("chat", True)
        tokenizer = load_encoder(name, 1 << 30).tokenizer
        tokenizer.chat_template = without_date(tokenizer.chat_template)  # a served model is told the real date
        self.encoder = Encoder(tokenizer, 1 << 30)

    def trained_outputs(self) -> Tensor:
        """From the path that training and `rlhf chat` use."""
        dist = DistributedContext("fp32", on_cpu=True)
        policy = Policy(self.name, self.encoder, dist, SharedConfig(chat=self.chat), train=False)
        self.stop_ids = policy.stop_ids
        self.replies = [self.encoder.turn(prompt, Reply(reply)).targets.tolist() for prompt, reply in self.probes]
        sequences = map(
            TokenSequence.of_completion, (self.encoder.prompt_ids(prompt) for prompt, _ in self.probes), self.replies
        )
        return torch.cat(policy.log_probs_of(list(sequences)))[:, 0]

    def write(self, folder: Path, dtype: torch.dtype, adapter: bool) -> dict[str, Any]:
        """Returns the notes to keep beside it."""
        tokenizer, notes = self.encoder.tokenizer, dict(self.notes)
        if adapter:
            for file in (ADAPTER_CONFIG, "adapter_model.safetensors"):
                shutil.copyfile(str(find_file(self.name, file)), folder / file)
            base, revision = split_revision(base_of(self.name))
            update_json(folder / ADAPTER_CONFIG, base_model_name_or_path=base, revision=revision)
        else:
            # As for full fine-tuning, which merges in fp32, into weights that no other model shares.
            model = load_policy(self.name, Placement(torch.device("cpu"), torch.float32), SharedConfig(lora=None)).model
            model.to(dtype).save_pretrained(folder)
            notes = {key: value for key, value in notes.items() if key not in ADAPTER_NOTES}
        if self.chat:  # servers that know one end token take the tokenizer's
            tokenizer.response_template = self.encoder.parser.response_template
            tokenizer = _ending_with(tokenizer, self.stop_ids[0])
        else:
            tokenizer.chat_template = None
        for file in PROCESSOR_FILES:  # without which a server does not load a multimodal class
            if path := find_file(base_of(self.name), file):
                shutil.copyfile(path, folder / file)
        tokenizer.save_pretrained(folder)
        copy_sentencepiece([self.name, base_of(self.name), *published_starts(self.name)], tokenizer, folder)
        # No max_new_tokens: vLLM takes it as a limit on every request. The notes keep the trained length.
        temperature = self.notes.get("sampling", {}).get("temperature", 1.0)
        ids = {"eos_token_id": self.stop_ids, "pad_token_id": self.stop_ids[0], "bos_token_id": tokenizer.bos_token_id}
        # transformers would otherwise add a top-k of 50.
        GenerationConfig(do_sample=True, top_k=0, top_p=1.0, temperature=temperature, **ids).save_pretrained(folder)
        return notes | {"chat": self.chat}

    def exported_outputs(self, folder: Path) -> Tensor:
        """From plain transformers, with the folder's own tokenizer and template."""
        base = base_of(str(folder))
        model = language_model_class(self.name).from_pretrained(**located(base), dtype=torch.float32, **SAFE_LOADING)
        if base != str(folder):
            fit_embeddings(model, adapter_weights(str(folder)))
            model = PeftModel.from_pretrained(model, folder)
        tokenizer, outputs = AutoTokenizer.from_pretrained(folder), []
        for (prompt, _), reply in zip(self.probes, self.replies, strict=True):
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True) if self.chat else tokenizer(prompt)
            logits = model(input_ids=torch.tensor([ids["input_ids"] + reply])).logits[0, -len(reply) - 1 : -1]
            outputs.append(logits.log_softmax(1)[range(len(reply)), reply])
        return torch.cat(outputs)


def _ending_with(tokenizer: Any, end_id: int) -> Any:
    """The template may itself write `eos_token`, so there that name keeps its old meaning."""
    if end_id != tokenizer.eos_token_id:
        tokenizer.chat_template = with_end_token(tokenizer.chat_template, tokenizer.eos_token)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end_id)
    return tokenizer
