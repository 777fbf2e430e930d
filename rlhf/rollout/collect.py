"""A rollout: sampled replies, with their scores and what the reference thinks of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.config import PPOConfig
from rlhf.data.encoding import EncodedPrompt, TokenSequence
from rlhf.data.records import Prompt, Reply
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.rewards.scorer import Term, shortened_by, term_inputs
from rlhf.rewards.sources.model import ModelTerm
from rlhf.rollout.sampler import Stream, sample, trainers_log_probs


@dataclass(frozen=True)
class Rollout:
    """This rank's replies of one iteration. A prompt's samples are next to each other."""

    iteration: int
    places: list[int]  # [B] each reply's number among those of all ranks
    prompts: list[Prompt]
    parsed: list[Reply]
    sequences: list[TokenSequence]
    finished: Tensor  # [B]
    scores: Tensor  # [B] the weighted sum of
    terms: dict[str, np.ndarray]  # [B] each reward's own score
    mask: Tensor  # [B, T] true at a reply's tokens, its stop token included
    sampler_log_probs: Tensor  # [B, T]
    policy_log_probs: Tensor  # [B, T]
    reference_log_probs: Tensor  # [B, T]
    shortened: int  # scores for which a reward model could not read the whole text
    states: list[Tensor]  # for each reply [tokens, E], if the critic is a head

    @property
    def replies(self) -> list[str]:
        """Their answers."""
        return [reply.text for reply in self.parsed]

    @property
    def log_ratios(self) -> Tensor:
        return self.policy_log_probs - self.reference_log_probs

    def records(self) -> list[dict[str, Any]]:
        columns = {
            "prompt": self.prompts,
            "reply": self.replies,
            "reward": self.scores.tolist(),
            "kl": self.log_ratios.sum(1).tolist(),
            "length": self.mask.sum(1).tolist(),
            "finished": self.finished.tolist(),
        }
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return [row | reply.fields for row, reply in zip(rows, self.parsed, strict=True)]


def collect(
    policy: Policy,
    reference: Policy,
    terms: Sequence[Term],
    guide: ModelTerm | None,
    chosen: Sequence[EncodedPrompt],
    iteration: int,
    config: PPOConfig,
) -> Rollout:
    """Sample and score this rank's share of the prompts. A head critic reads `guide`'s states, else the reference's."""
    count, device, head = config.samples_per_prompt, policy.dist.device, config.critic == "head"
    mine = policy.dist.balanced_indices([len(each.ids) + count * config.reply_limit for each in chosen])
    keys = [(config.seed, Stream.TRAINING, iteration, at) for at in mine]
    drawn = sample(policy, [chosen[at].ids for at in mine], keys, count, config.reply_limit, config.temperature)
    asked = [chosen[at] for at in mine for _ in range(count)]
    parsed = [each.reply(row.prompt) for row, each in zip(asked, drawn, strict=True)]
    prompts, replies, columns = term_inputs(asked, parsed)
    sequences = [each.sequence for each in drawn]

    referred = reference.log_probs_of(sequences, config.temperature, states=head and not guide)
    states, scores, shortened = [rows[:, 2:] for rows in referred], {}, shortened_by(terms)
    for term in terms:
        if head and guide and term is guide:
            numbers, states = guide.model.with_states(prompts, parsed, sequences)
            scores[term.name] = term.checked(numbers, replies)
        else:
            scores[term.name] = term(prompts, replies, columns)

    def padded(rows: Sequence[Any]) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True).to(device)

    return Rollout(
        iteration=iteration,
        places=[at * count + each for at in mine for each in range(count)],
        prompts=prompts,
        parsed=parsed,
        sequences=sequences,
        finished=torch.tensor([each.finished for each in drawn], device=device),
        scores=torch.tensor(sum(term.weight * scores[term.name] for term in terms), dtype=torch.float32, device=device),
        terms=scores,
        mask=padded([np.ones(len(sequence.output_positions), dtype=bool) for sequence in sequences]),
        sampler_log_probs=padded([each.log_probs for each in drawn]),
        policy_log_probs=padded(trainers_log_probs(policy, drawn, config.temperature)),
        shortened=shortened_by(terms) - shortened,
        reference_log_probs=padded([rows[:, 0] for rows in referred]),
        states=states if head else [],
    )


def described(rollout: Rollout, dist: DistributedContext, config: PPOConfig) -> dict[str, float]:
    """The tokens of all ranks' replies, and means over them."""
    sums = {
        "tokens": sum(len(sequence.ids) for sequence in rollout.sequences),
        "reward": rollout.scores.sum(),
        "kl": rollout.log_ratios.sum(),
        "length": rollout.mask.sum(),
        "unfinished": (~rollout.finished).sum(),
        "empty": sum(not reply.shown.strip() for reply in rollout.parsed),
        "shortened": rollout.shortened,
        **{f"reward/{name}": scores.sum() for name, scores in rollout.terms.items()},
    }
    totals = dist.all_reduce(torch.tensor([float(total) for total in sums.values()], dtype=torch.float64))
    means = totals / (config.prompts_per_iteration * config.samples_per_prompt)
    return dict(zip(sums, means.tolist(), strict=True)) | {"tokens": int(totals[0])}
