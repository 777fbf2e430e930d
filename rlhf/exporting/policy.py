"""Exporting a policy: its weights, and the generation config that makes `generate` sample as in training."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from rlhf.config import SharedConfig
from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.records import Prompt, Reply
from rlhf.data.template_edits import with_eos_token, without_date
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.exporting.card import hub_ancestors
from rlhf.exporting.servers import copy_sentencepiece
from rlhf.models.adapters import resize_embeddings
from rlhf.models.classes import adapter_weights, language_model_class
from rlhf.models.folders import ADAPTER_CONFIG, SAFE_LOADING, base_of, pretrained_args, read_metadata, split_revision
from rlhf.models.loading import Placement, load_policy
from rlhf.models.saving import PROCESSOR_FILES, copy_files, update_json
from rlhf.models.tokenizers import load_encoder


class PolicyExport:
    unit = "log-probability"

    def __init__(self, name: str, probes: list[tuple[Prompt, str]]) -> None:
        self.name, self.metadata, self.probes = name, read_metadata(name), probes
        self.chat = self.metadata.get("chat", True)
        tokenizer = load_encoder(name, 1 << 30).tokenizer
        tokenizer.chat_template = without_date(tokenizer.chat_template)  # a served model is told the real date
        self.encoder = Encoder(tokenizer, 1 << 30)

    def trained_outputs(self) -> Tensor:
        """The probes' log-probabilities, computed as in training and in `rlhf chat`."""
        dist = DistributedContext("fp32", on_cpu=True)
        policy = Policy(self.name, self.encoder, dist, SharedConfig(chat=self.chat), train=False)
        self.stop_ids = policy.stop_ids
        self.replies = [self.encoder.turn(prompt, Reply(reply)).targets.tolist() for prompt, reply in self.probes]
        prompts = [self.encoder.prompt_ids(prompt) for prompt, _ in self.probes]
        sequences = list(map(TokenSequence.of_completion, prompts, self.replies))
        return torch.cat(policy.log_probs_of(sequences))[:, 0]

    def write(self, folder: Path, dtype: torch.dtype, adapter: bool) -> dict[str, Any]:
        """Write the model, and return the metadata to save with it."""
        tokenizer = self.encoder.tokenizer
        if adapter:
            copy_files(self.name, [ADAPTER_CONFIG, "adapter_model.safetensors"], folder)
            base, revision = split_revision(base_of(self.name))
            update_json(folder / ADAPTER_CONFIG, base_model_name_or_path=base, revision=revision)
        else:
            # Loading for full fine-tuning merges the adapter in fp32, into weights that no other model shares.
            model = load_policy(self.name, Placement(torch.device("cpu"), torch.float32), SharedConfig(lora=None)).model
            model.to(dtype).save_pretrained(folder)
        if self.chat:  # servers that support only one end token use the tokenizer's
            tokenizer.response_template = self.encoder.parser.response_template
            tokenizer = _with_eos_token(tokenizer, self.stop_ids[0])
        else:
            tokenizer.chat_template = None
        copy_files(base_of(self.name), PROCESSOR_FILES, folder)  # servers need them to load a multimodal class
        tokenizer.save_pretrained(folder)
        copy_sentencepiece([self.name, base_of(self.name), *hub_ancestors(self.name)], tokenizer, folder)
        # No max_new_tokens: vLLM would apply it to every request. rlhf.json keeps the trained length.
        temperature = self.metadata.get("sampling", {}).get("temperature", 1.0)
        ids = {"eos_token_id": self.stop_ids, "pad_token_id": self.stop_ids[0], "bos_token_id": tokenizer.bos_token_id}
        # transformers would otherwise add a top-k of 50.
        GenerationConfig(do_sample=True, top_k=0, top_p=1.0, temperature=temperature, **ids).save_pretrained(folder)
        return self.metadata | {"chat": self.chat}

    def exported_outputs(self, folder: Path) -> Tensor:
        """The probes' log-probabilities under plain transformers, with the exported tokenizer and template."""
        base, model_class = base_of(str(folder)), language_model_class(self.name)
        model = model_class.from_pretrained(**pretrained_args(base), dtype=torch.float32, **SAFE_LOADING)
        if base != str(folder):
            resize_embeddings(model, adapter_weights(str(folder)))
            model = PeftModel.from_pretrained(model, folder)
        tokenizer, outputs = AutoTokenizer.from_pretrained(folder), []
        for (prompt, _), reply in zip(self.probes, self.replies, strict=True):
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True) if self.chat else tokenizer(prompt)
            logits = model(input_ids=torch.tensor([ids["input_ids"] + reply])).logits[0, -len(reply) - 1 : -1]
            outputs.append(logits.log_softmax(1)[range(len(reply)), reply])
        return torch.cat(outputs)


def _with_eos_token(tokenizer: Any, end_id: int) -> Any:
    """Make `end_id` the EOS token. Where the chat template uses `eos_token`, it still renders the old token."""
    if end_id != tokenizer.eos_token_id:
        tokenizer.chat_template = with_eos_token(tokenizer.chat_template, tokenizer.eos_token)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end_id)
    return tokenizer
