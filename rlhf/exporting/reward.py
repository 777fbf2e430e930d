"""Exporting a reward model as a plain sequence classifier, with its calibration folded into the score head."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from rlhf.config import SharedConfig
from rlhf.data.messages import answered
from rlhf.data.records import Prompt
from rlhf.data.template_edits import FOR_SCORING
from rlhf.engine.classifier import Classifier
from rlhf.engine.distributed import DistributedContext
from rlhf.errors import UserError
from rlhf.models.classes import classifier_class
from rlhf.models.folders import SAFE_LOADING, is_calibrated, read_metadata
from rlhf.models.loading import Placement, load_classifier
from rlhf.rewards.model import RewardModel

HEAD_FILE = "score_head.safetensors"
# Strips the final end token: with such a template, the score was trained at the token before it.
WITHOUT_END = "{% set text %}TEMPLATE{% endset %}{{ text.removesuffix(eos_token) }}"


class RewardExport:
    unit = "score"

    def __init__(self, name: str, probes: list[tuple[Prompt, str]]) -> None:
        if not is_calibrated(read_metadata(name)):
            raise UserError(f"{name} is a classifier that was not trained here, so there is nothing to export.")
        self.name, self.probes, self.trained = name, probes, RewardModel(name)
        self.is_stock = classifier_class(name) is not None

    def trained_outputs(self) -> Tensor:
        model = RewardModel(self.name)
        model.classifier = Classifier(self.name, DistributedContext("fp32", on_cpu=True), SharedConfig(), train=False)
        return torch.tensor(model(*zip(*self.probes, strict=True)))

    def write(self, folder: Path, dtype: torch.dtype, adapter: bool) -> dict[str, Any]:
        """Write the model, and return the metadata to save with it."""
        if adapter:
            raise UserError("a reward model is exported merged, as a plain classifier; leave out --adapter.")
        trained, tokenizer = self.trained, self.trained.encoder.tokenizer
        model = load_classifier(self.name, Placement(torch.device("cpu"), torch.float32), SharedConfig(lora=None)).model
        *_, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == 1)
        head.weight.div_(trained.temperature)
        offset = trained.offset / trained.temperature
        if head.bias is not None:
            head.bias.div_(trained.temperature).sub_(offset)
            offset = 0.0
        if not tokenizer.cls_token:
            # transformers scores the last non-pad token. With EOS as the pad, that is the one scored in training.
            if not tokenizer.chat_template.startswith(FOR_SCORING):
                tokenizer.chat_template = WITHOUT_END.replace("TEMPLATE", tokenizer.chat_template.removesuffix("\n"))
            tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
            model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        model.config.update({"problem_type": "regression", "reward_offset": offset})
        model.config.update({"id2label": {0: "reward"}, "label2id": {"reward": 0}})
        model.to(dtype).save_pretrained(folder)
        if not self.is_stock:
            save_file({"weight": head.weight.data}, folder / HEAD_FILE)
        tokenizer.save_pretrained(folder)
        return trained.metadata | {"calibration": {"temperature": 1.0, "offset": offset}, "origin": trained.origin}

    def exported_outputs(self, folder: Path) -> Tensor:
        """The probes' scores under plain transformers, in one padded batch."""
        model_class = AutoModelForSequenceClassification if self.is_stock else AutoModel
        model = model_class.from_pretrained(folder, dtype=torch.float32, **SAFE_LOADING)
        tokenizer, options = AutoTokenizer.from_pretrained(folder), {"padding": True, "return_tensors": "pt"}
        probes: list[tuple[Any, str]] = self.probes
        if not self.trained.metadata["chat"]:
            inputs = tokenizer([prompt + reply for prompt, reply in probes], **options)
        elif tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template([answered(*probe) for probe in probes], **options)
        else:
            inputs = tokenizer([prompt[0]["content"] for prompt, _ in probes], [r for _, r in probes], **options)
        if self.is_stock:
            return model(**inputs).logits[:, 0] - model.config.reward_offset
        last = model(**inputs).last_hidden_state[range(len(probes)), inputs["attention_mask"].sum(1) - 1]
        return last @ load_file(folder / HEAD_FILE)["weight"][0].float() - model.config.reward_offset
