"""The replies that a comparison judges: each model's, measured under the first."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf.console import working
from rlhf.data.encoding import TokenSequence
from rlhf.data.records import Prompt, PromptRow, Reply
from rlhf.engine.policy import Policy
from rlhf.evaluation.best_of import best_of, most_kl
from rlhf.evaluation.measuring import measured, reply_in
from rlhf.evaluation.metrics import Measured, with_traits
from rlhf.rewards.scorer import Term, origins_of
from rlhf.rollout.policies import PolicySet
from rlhf.rollout.sampler import Drawn, rescored


@dataclass(frozen=True)
class Entrant:
    name: str
    rows: list[Measured]
    origins: Sequence[str]  # of the rewards that shaped its replies

    def reply(self, n: int) -> Reply:
        return reply_in(self.rows[n], self.name)

    @property
    def parsed(self) -> list[Reply]:
        return [reply_in(row, self.name) for row in self.rows]

    @property
    def replies(self) -> list[str]:
        return [reply_in(row).shown for row in self.rows]


def entrants_of(
    policies: PolicySet,
    asking: Sequence[PromptRow],
    ids: Sequence[Sequence[list[int]]],
    count: int | None,
    rewards: Sequence[Term],
) -> list[Entrant]:
    """The models, with the first one's best of `count` after it.

    `asking` has a prompt for each reply, and `ids` each prompt once. Different models draw independently; a model
    that is named twice gives the same replies.
    """
    prompts, samples, entrants = [row.prompt for row in asking], len(asking) // len(ids[0]), []
    first = policies.load(0, chat := not isinstance(prompts[0], str))

    def rows_of(name: str, drawn: Sequence[Drawn], same: bool, kl_at: float | None) -> list[Measured]:
        sequences = [
            TokenSequence.of_completion(ids[0][n // samples], each.sequence.targets.tolist())
            if same
            else _retold(first, prompts[n], ids[0][n // samples], each)
            for n, each in enumerate(drawn)
        ]
        with working(f"{name}: measuring the replies under {policies.names[0]}"):
            return with_traits(measured(prompts, drawn, first, sequences, kl_at=kl_at, loss=True))

    for at, name in enumerate(policies.names):
        policy = policies.load(at, chat) if at else first
        drawn = policies.draw(at, policy, ids[at], samples, policies.first_twin(at))
        drawn = rescored(policy, drawn, policies.temperature) if at else drawn
        del policy
        gc.collect()
        same = policies.encoders[at].tokenizer.get_vocab() == first.encoder.tokenizer.get_vocab()
        rows = rows_of(name, drawn, same, policies.temperature if same and at else None)
        entrants.append(Entrant(name, rows, policies.notes[at].get("rewards", [])))
    if count:
        name = f"best of {count}"
        drawn = policies.draw(0, first, ids[0], samples * count, len(entrants))
        groups = [drawn[start : start + count] for start in range(0, len(drawn), count)]
        best = [own[n] for own, n in zip(groups, best_of(asking, groups, rewards), strict=True)]
        rows = [row | {"kl": most_kl(count)} for row in rows_of(name, best, True, None)]
        entrants.insert(1, Entrant(name, rows, [*entrants[0].origins, *origins_of(rewards)]))
    return entrants


def _retold(reader: Policy, prompt: Prompt, ids: list[int], drawn: Drawn) -> TokenSequence:
    """A reply from a model with another tokenizer, in the reader's tokens."""
    *words, end = reader.encoder.turn(prompt, replace(drawn.reply(prompt), cut_off=False)).targets.tolist()
    tokens = [*words, end] if drawn.finished or not words else words
    return TokenSequence.of_completion(ids, tokens[: reader.encoder.max_length - len(ids)])
