"""Sampled replies as rows, measured under a reference."""

from collections.abc import Sequence

from rlhf.data.encoding import TokenSequence
from rlhf.data.records import Prompt, Reply
from rlhf.engine.policy import Policy
from rlhf.evaluation.metrics import Measured
from rlhf.rollout.sampler import Drawn


def measured(
    prompts: Sequence[Prompt],
    drawn: Sequence[Drawn],
    reference: Policy,
    sequences: Sequence[TokenSequence],
    *,
    kl_at: float | None,
    loss: bool,
) -> list[Measured]:
    """`sequences` are the replies as the reference reads them.

    The KL is at the temperature `kl_at` that they were drawn at. The loss, for perplexity, is always at 1.
    """
    temperatures = {kl_at, 1.0 if loss else None} - {None}
    sums = {t: reference.sequence_log_probs_of(sequences, t) for t in temperatures if t}
    replies = map(Drawn.reply, drawn, prompts)
    return [
        {
            "reply": reply.text,
            **reply.fields,
            "sampled": (reply.ids, reply.decoded),
            "tokens": sequence.targets.tolist(),
            "finished": each.finished,
        }
        | ({"kl": float(each.log_probs.sum()) - sums[kl_at][at]} if kl_at else {})
        | ({"loss": -sums[1.0][at]} if loss else {})
        for at, (reply, each, sequence) in enumerate(zip(replies, drawn, sequences, strict=True))
    ]


def reply_in(row: Measured, model: str | None = None) -> Reply:
    calls = tuple(row.get("tool_calls", ()))
    return Reply(row["reply"], model, row.get("reasoning", ""), calls, not row["finished"], *row["sampled"])
