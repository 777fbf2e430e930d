"""Token by token, where a policy differs from its reference, and which tokens each of them found likeliest."""

from collections.abc import Sequence
from typing import Any

import torch

from rlhf.data.encoding import TokenSequence
from rlhf.data.parsing import decode_after
from rlhf.engine.policy import Policy
from rlhf.rollout.episode import Episode

TYPICAL, FARTHEST = 4, 2  # episodes shown: the first ones, and then those with the largest KL
MAX_TOKENS, TOP_K = 256, 4


def token_kl_examples(episodes: Sequence[Episode], policy: Policy, reference: Policy, temperature: float) -> list[dict]:
    farthest = sorted(episodes[TYPICAL:], key=lambda episode: -episode.metrics["kl"])[:FARTHEST]
    models = {"policy": policy, "reference": reference}
    return [
        {"prompt": episode.prompt, "kl": episode.metrics["kl"], "tokens": _tokens(episode, models, temperature)}
        for episode in [*episodes[:TYPICAL], *farthest]
    ]


@torch.no_grad()
def _tokens(episode: Episode, models: dict[str, Policy], temperature: float) -> list[dict[str, Any]]:
    tokenizer, tokens, shown = models["policy"].encoder.tokenizer, [], ""
    sequence = TokenSequence(episode.ids, episode.sequence.output_positions[:MAX_TOKENS])
    prompt, reply = episode.ids[: episode.loss_mask.argmax()].tolist(), sequence.targets.tolist()
    log_probs = {name: model.logits([sequence], temperature).log_softmax(1).cpu() for name, model in models.items()}

    def view(row: torch.Tensor, token: int) -> dict[str, Any]:
        values, choices = (each.tolist() for each in row.topk(TOP_K))
        words = [decode_after(tokenizer, prompt, [choice]) for choice in choices]
        return {"log_prob": row[token].item(), "likeliest": list(zip(words, values, strict=True))}

    for t, token in enumerate(reply):
        # A character that takes several tokens is shown with its last.
        so_far = decode_after(tokenizer, prompt, reply[: t + 1]).rstrip("\ufffd")
        views = {name: view(rows[t], token) for name, rows in log_probs.items()}
        tokens.append({"text": so_far[len(shown) :], **views})
        shown = so_far
    return tokens
