"""Loading a model's tokenizer, with the chat template that it is trained and saved with."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer

from rlhf.config import SharedConfig
from rlhf.data import template_edits
from rlhf.data.encoding import Encoder
from rlhf.data.records import Reply
from rlhf.data.template import ANSWER, REASONING, ChatTemplate, TemplateRejected
from rlhf.errors import UserError
from rlhf.models.folders import base_of, find_file, pretrained_args, read_config, read_json, reading_model, resolve

# The default uses only tokens that a base model already knows, so LoRA can learn to stop with no new embeddings.
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}{{ 'Assistant: ' + message['content'] + eos_token }}"
    "{% else %}{{ message['role'] | capitalize + ': ' + message['content'] + '\n\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)


def load_tokenizer(source: Any) -> Any:
    """Copy a tokenizer, or load the one that belongs to a model's name or folder."""
    if not isinstance(source, str | os.PathLike):
        return copy.deepcopy(source)
    name = resolve(source)
    if not find_file(name, "tokenizer_config.json"):
        name = base_of(name)
    with reading_model(name):
        tokenizer = AutoTokenizer.from_pretrained(**pretrained_args(name), trust_remote_code=False)
    # Some multimodal checkpoints store the chat template only for their processor.
    tokenizer.chat_template = tokenizer.chat_template or read_json(name, "chat_template.json").get("chat_template")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{name} has no tokenizer files; save the model's tokenizer there.")
    return tokenizer


def position_limit(model: str, tokenizer: Any) -> int:
    """The model's maximum sequence length."""
    limit = getattr(read_config(model).get_text_config(), "max_position_embeddings", None) or 0
    limit = limit if limit > 0 else 1 << 30
    # RoBERTa's config counts two reserved positions, so for an encoder the tokenizer has the true limit.
    return min(limit, tokenizer.model_max_length) if tokenizer.cls_token else limit


def load_encoder(
    model: str,
    max_length: int,
    system: str | None = None,
    tokenizer: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
    date: str | None = None,
    generates: bool = True,
) -> Encoder:
    """The encoder for a model that is trained or sampled. A decoder that has no chat template gets one.

    `system`, `options` (chat_template_kwargs) and `date` are written into the template.
    """
    tokenizer = load_tokenizer(tokenizer or model)
    limit = min(max_length, position_limit(model, tokenizer))
    if not generates and not tokenizer.chat_template and tokenizer.cls_token:
        return Encoder(tokenizer, limit)
    if tokenizer.eos_token is None:
        raise UserError(f"{model} cannot write replies: its tokenizer has no end token. Give a causal language model.")
    if tokenizer.chat_template:
        template = template_edits.for_generation(tokenizer.get_chat_template())
    else:
        template = ("{{ bos_token }}" if Encoder(tokenizer, limit).start_ids else "") + TEMPLATE
    used = {name: value for name, value in (options or {}).items() if re.search(rf"\b{name}\b", template)}
    if generates and (unused := sorted(set(options or ()) - set(used))):
        raise UserError(f"chat_template_kwargs sets {unused[0]}, which the chat template of {model} never reads.")
    template = template_edits.with_options(with_string_content(model, tokenizer, template), used)
    template = template_edits.with_system(template, system) if system else template
    tokenizer.chat_template = template_edits.with_date(template, date) if date else template
    return Encoder(tokenizer, limit)


def encoder_for(model: str, config: SharedConfig, tokenizer: Any = None, *, generates: bool = True) -> Encoder:
    """The encoder for a stage. With `generates=False`, it uses a reward model's scoring template."""
    options: dict[str, Any] = {
        "options": config.chat_template_kwargs,
        "date": config.template_date,
        "generates": generates,
    }
    encoder = load_encoder(model, config.max_length, config.system, tokenizer, **options)
    if generates or not encoder.tokenizer.chat_template:
        return encoder
    encoder.tokenizer.chat_template = encoder.template.for_scoring()
    return Encoder(encoder.tokenizer, encoder.max_length)


def with_string_content(model: str, tokenizer: Any, template: str) -> str:
    """Adapt a template that accepts only content parts to plain strings, and check that it renders both turns."""
    cause = "it does not print a question and its answer"
    for tokenizer.chat_template in (template, template_edits.with_parts(template)):
        try:
            text = ChatTemplate(tokenizer).render([{"role": "user", "content": REASONING}, Reply(ANSWER).message])
        except TemplateRejected as error:
            cause = str(error.__cause__)
            continue
        if REASONING in text and ANSWER in text:
            return tokenizer.chat_template
    raise UserError(f"the chat template of {model} cannot be used: {cause}. Give a tokenizer with another template.")
