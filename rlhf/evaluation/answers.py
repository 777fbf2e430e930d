"""Sampled replies as rows, measured under a reference."""

from collections.abc import Sequence

from rlhf.data.encoding import Passage
from rlhf.data.records import Prompt
from rlhf.engine.policy import Policy
from rlhf.engine.sampler import Sample
from rlhf.evaluation.traits import Row


def reply_text(prompt: Prompt, drawn: Sample) -> str:
    """A chat reply as data holds it, without the space around it. A continuation keeps its own."""
    return drawn.text if isinstance(prompt, str) else drawn.text.strip()


def measured(
    prompts: Sequence[Prompt],
    drawn: Sequence[Sample],
    reference: Policy,
    passages: Sequence[Passage],
    *,
    kl_at: float | None,
    loss: bool,
) -> list[Row]:
    """`passages` are the replies as the reference reads them.

    The KL is at the temperature `kl_at` that they were drawn at. The loss, for perplexity, is always at 1.
    """
    temperatures = {kl_at, 1.0 if loss else None} - {None}
    sums = {t: [rows[:, 0].sum().item() for rows in reference.log_probs_of(passages, t)] for t in temperatures if t}
    return [
        {"reply": reply_text(prompt, each), "tokens": passage.targets.tolist(), "finished": each.finished}
        | ({"kl": float(each.log_probs.sum()) - sums[kl_at][at]} if kl_at else {})
        | ({"loss": -sums[1.0][at]} if loss else {})
        for at, (prompt, each, passage) in enumerate(zip(prompts, drawn, passages, strict=True))
    ]
