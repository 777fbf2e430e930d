"""A model's tokenizer, with the chat template that it is trained and saved with."""

import copy
import json
import os
from typing import Any

from transformers import AutoTokenizer

from rlhf.data.encoding import Encoder
from rlhf.errors import UserError
from rlhf.models.folders import base_of, find_file, read_config, reading_model, resolve

# Plain words and the end token that the base model already knows: no new rows to train, so LoRA learns to stop.
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}{{ 'Assistant: ' + message['content'] + eos_token }}"
    "{% else %}{{ message['role'] | capitalize + ': ' + message['content'] + '\n\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)


def load_tokenizer(source: Any) -> Any:
    """A private copy of a tokenizer, or of the one that belongs to a model's name or folder."""
    if not isinstance(source, str | os.PathLike):
        return copy.deepcopy(source)
    name = resolve(source)
    if not find_file(name, "tokenizer_config.json"):
        name = base_of(name)
    with reading_model(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{name} has no tokenizer files; save the model's tokenizer there.")
    return tokenizer


def position_limit(model: str, tokenizer: Any) -> int:
    """The most tokens that the model can read."""
    limit = getattr(read_config(model).get_text_config(), "max_position_embeddings", None) or 1 << 30
    # RoBERTa's config counts two reserved positions; an encoder's tokenizer has the true figure.
    return min(limit, tokenizer.model_max_length) if tokenizer.cls_token else limit


def load_encoder(
    model: str, max_length: int, system: str | None = None, tokenizer: Any = None, *, writes: bool = True
) -> Encoder:
    """The encoder for a model that is trained or sampled. A decoder that has no chat template gets one."""
    tokenizer = load_tokenizer(tokenizer or model)
    encoder = Encoder(tokenizer, min(max_length, position_limit(model, tokenizer)))
    if not writes and not tokenizer.chat_template and tokenizer.cls_token:
        return encoder
    if tokenizer.eos_token is None:
        raise UserError(f"{model} cannot write replies: its tokenizer has no end token. Give a causal language model.")
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
    else:
        template = ("{{ bos_token }}" if encoder.start_ids else "") + TEMPLATE
    tokenizer.chat_template = with_system(template, system) if system else template
    return encoder


def with_system(template: str, system: str) -> str:
    """A template that supplies this system prompt, so that it goes wherever the model goes."""
    # A JSON string is also a Jinja string literal, so the prompt stays text.
    opening = (
        "{% if messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{{'role': 'system', 'content': {json.dumps(system, ensure_ascii=False)}}}] + messages %}}"
        "{% endif %}"
    )
    return template if template.startswith(opening) else opening + template
