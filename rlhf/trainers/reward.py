"""The reward model: fit Bradley-Terry scores to comparisons, then calibrate and test them on held-out ones."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from rlhf.config import RewardConfig
from rlhf.console import working
from rlhf.data.encoding import Passage
from rlhf.data.read import read_comparisons
from rlhf.data.records import Comparison
from rlhf.data.scoring import scoring_passages
from rlhf.data.shelf import Shelved
from rlhf.data.splits import split_key
from rlhf.data.tally import Tally
from rlhf.engine.scorer import Scorer
from rlhf.evaluation.accuracy import Pairs, accuracy, fitted_temperature, longer_wins
from rlhf.evaluation.results import RewardResult
from rlhf.models.saving import save_model
from rlhf.objectives.preference import Win, preference_loss
from rlhf.rewards.contests import Contest, contests_of, joined_wins
from rlhf.trainers.base import Trainer
from rlhf.trainers.supervised import fit, passages_of

CENTRING_ROWS = 256  # training contests whose scores give the centre when there is no validation data


class RewardTrainer(Trainer[RewardConfig, Contest, RewardResult]):
    """Trains a reward model on pairs, ties, rankings and repeated votes. `model` is a decoder or an encoder."""

    name, config_type, result_type = "reward", RewardConfig, RewardResult
    writes = False
    read = staticmethod(read_comparisons)

    @staticmethod
    def key(row: Comparison) -> int:
        return split_key(row.prompt)

    def encode(self, rows: Sequence[Comparison], tally: Tally) -> Iterator[Contest]:
        return contests_of(rows, partial(scoring_passages, self.encoder), tally)

    @staticmethod
    def shelved(contest: Contest) -> Shelved:
        return contest.passages, (contest.key, contest.replies, contest.wins)

    @staticmethod
    def unshelved(passages: list[Passage], rest: Any) -> Contest:
        key, replies, wins = rest
        return Contest(key, replies, passages, [Win(*win) for win in wins])

    def run(self) -> dict[str, Any]:
        scorer = Scorer(self.model, self.machine, self.config, train=True)
        # The data's mean weight, not the step's: otherwise a step of light votes would count as much as any other.
        weight = sum(win.weight for contest in self.splits.train for win in contest.wins) / len(self.splits.train)
        fit(
            scorer,
            self.splits.train,
            loss=lambda contests: preference_loss(scorer.outputs(passages_of(contests))[:, 0], joined_wins(contests)),
            divisor=lambda contests: weight * len(contests),
            config=self.config,
            stage=self.stage,
        )
        with working("reward: scoring held-out comparisons"):
            figures, notes = self._judge(scorer)
        with scorer.whole(saving=True):
            self.stage.save_model(lambda folder: save_model(scorer.loaded, self.encoder.tokenizer, folder, **notes))
        return figures

    def _judge(self, scorer: Scorer) -> tuple[dict[str, Any], dict[str, Any]]:
        """The result's figures, and what is kept beside the model."""
        size = self.config.eval_size
        validation, test = (_scored(scorer, split[:size]) for split in (self.splits.validation, self.splits.test))
        typical = validation or _scored(scorer, self.splits.train[:CENTRING_ROWS])
        temperature = fitted_temperature(Pairs.of(validation))
        calibration = {"temperature": temperature, "offset": float(np.concatenate([row[2] for row in typical]).mean())}
        longer = longer_wins(Pairs.of((c.key, c.replies, [0.0] * len(c.replies), c.wins) for c in self.splits.train))
        figures = accuracy(Pairs.of(test).scaled(temperature), longer)
        # No temperature changes which reply wins, so validation pairs are as fair a test of that as any.
        pooled = accuracy(Pairs.of(validation + test), longer)
        verdict = {"beats_chance": pooled.get("low", 0) > 0.5, "beats_length": figures.get("lead_low", 0) > 0}
        held_out = {name: pooled.get(name) for name in ("accuracy", "low", "high", "pairs")} | verdict
        notes = {"chat": self.chat, "max_length": self.encoder.max_length, "calibration": calibration}
        return figures | calibration | verdict, notes | {"held_out": held_out}


def _scored(scorer: Scorer, contests: Sequence[Contest]) -> list[tuple]:
    """What `Pairs.of` takes."""
    mine = scorer.machine.share(contests)
    outputs = iter(scorer.each(scorer.outputs, passages_of(mine)))
    scores = scorer.machine.gather([[output.item() for output in islice(outputs, len(c.passages))] for c in mine])
    return [(c.key, c.replies, each, c.wins) for c, each in zip(contests, scores, strict=True)]
