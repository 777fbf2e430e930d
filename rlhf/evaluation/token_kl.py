"""Token by token, where a policy left its reference, and what each of them would have said."""

from collections.abc import Sequence
from typing import Any

import torch

from rlhf.data.encoding import EncodedPrompt, TokenSequence
from rlhf.data.parsing import text_after
from rlhf.engine.policy import Policy
from rlhf.evaluation.metrics import Measured

TYPICAL, FARTHEST = 4, 2  # replies shown: the first, and then those with the largest KL
TOKENS, LIKELIEST = 256, 4


def departures(
    policy: Policy,
    reference: Policy,
    prompts: Sequence[EncodedPrompt],
    rows: Sequence[Measured],
    temperature: float,
) -> list[Measured]:
    """`rows` are the policy's replies to the prompts."""
    farthest = sorted(range(TYPICAL, len(rows)), key=lambda at: -rows[at]["kl"])[:FARTHEST]
    return [
        {
            "prompt": prompts[at].prompt,
            "kl": rows[at]["kl"],
            "tokens": _tokens(policy, reference, prompts[at].ids, rows[at]["tokens"][:TOKENS], temperature),
        }
        for at in [*range(len(rows))[:TYPICAL], *farthest]
    ]


@torch.no_grad()
def _tokens(
    policy: Policy, reference: Policy, prompt: list[int], reply: list[int], temperature: float
) -> list[Measured]:
    tokenizer, tokens, shown = policy.encoder.tokenizer, [], ""
    models = {"policy": policy, "reference": reference}
    sequence = TokenSequence.of_completion(prompt, reply)
    log_probs = {name: model.logits([sequence], temperature).log_softmax(1).cpu() for name, model in models.items()}

    def view(row: torch.Tensor, token: int) -> dict[str, Any]:
        values, choices = (each.tolist() for each in row.topk(LIKELIEST))
        words = [text_after(tokenizer, prompt, [choice]) for choice in choices]
        return {"log_prob": row[token].item(), "likeliest": list(zip(words, values, strict=True))}

    for at, token in enumerate(reply):
        # A character that takes several tokens is shown with its last.
        so_far = text_after(tokenizer, prompt, reply[: at + 1]).rstrip("\ufffd")
        tokens.append(
            {"text": so_far[len(shown) :], **{name: view(rows[at], token) for name, rows in log_probs.items()}}
        )
        shown = so_far
    return tokens
