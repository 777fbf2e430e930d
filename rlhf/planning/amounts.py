"""Estimated token counts of a stage's data. No tokenizer is needed: a token is assumed to be four bytes."""

import math
from dataclasses import dataclass

import numpy as np

from rlhf.config import StageConfig
from rlhf.data.read import Data, read_comparisons, read_demonstrations, read_prompts
from rlhf.data.records import Prompt

BYTES_PER_TOKEN, TOKENS_PER_TURN = 4, 6
CHAT_NEGATIVES, TEXT_NEGATIVES = (3, 1.7), (1.25, 0.4)  # per row: their number, and their length in real replies


@dataclass(frozen=True)
class TokenCounts:
    """Each array has one entry per row of the data."""

    prompts: np.ndarray  # tokens
    replies: np.ndarray  # tokens, summed over the row's replies
    counts: np.ndarray  # the number of replies

    @property
    def lengths(self) -> np.ndarray:
        return self.prompts + self.replies


def count_tokens(stage: str, data: Data, config: StageConfig) -> TokenCounts:
    rows: list[tuple[float, float, float]]
    if stage == "sft":
        rows = []
        for row in read_demonstrations(data, chat=config.chat):
            windows = 1 if row.prompt else math.ceil(_tokens(row.reply) / config.max_length)
            rows += [(_tokens(row.prompt), _tokens(row.reply) / windows, 1)] * windows
    elif stage in ("reward", "dpo"):
        votes = read_comparisons(data, chat=config.chat)
        rows = [(_tokens(v.prompt), sum(_tokens(r.text) for r in v.replies), len(v.replies)) for v in votes]
        if getattr(config, "synthetic_negatives", 0):
            more, size = CHAT_NEGATIVES if config.chat else TEXT_NEGATIVES
            rows = [(prompt, replies * (1 + size / count), count + more) for prompt, replies, count in rows]
    else:
        rows = [(_tokens(prompt), 0, 0) for prompt in read_prompts(data, chat=config.chat)]
    prompts, replies, counts = np.array(rows, dtype=float).reshape(-1, 3).T
    kept = (config.max_length / (prompts + replies / counts.clip(min=1))).clip(max=1)  # fraction left by truncation
    return TokenCounts(prompts * kept, replies * kept, counts)


def _tokens(text: Prompt) -> float:
    if isinstance(text, str):
        return len(text.encode(errors="replace")) / BYTES_PER_TOKEN + 1
    return sum(_tokens(message["content"]) + TOKENS_PER_TURN for message in text) + TOKENS_PER_TURN
