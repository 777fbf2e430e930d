"""The reward model: fit Bradley-Terry scores to comparisons, then calibrate and test them on held-out ones."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rlhf.config import RewardConfig
from rlhf.console import working
from rlhf.data.records import Comparison, Message
from rlhf.data.scoring import check_scorable, data_sequences
from rlhf.data.tally import Tally
from rlhf.engine.classifier import Classifier
from rlhf.evaluation.accuracy import Pairs, accuracy, fitted_temperature
from rlhf.models.saving import save_model
from rlhf.objectives.preference import preference_loss
from rlhf.rewards.preference_groups import PreferenceGroup, joined_wins, preference_groups
from rlhf.runs.results import RewardResult
from rlhf.trainers.base import Trainer
from rlhf.trainers.preferring import ReadsComparisons, divisor_for, favours_longer, scored
from rlhf.trainers.supervised import Objective, fit, sequences_of

CENTRING_ROWS = 256  # training contests whose scores give the centre when there is no validation data


class RewardTrainer(ReadsComparisons, Trainer[RewardConfig, PreferenceGroup, RewardResult]):
    """Trains a reward model on pairs, ties, rankings and repeated votes. `model` is a decoder or an encoder."""

    name, config_type, result_type = "reward", RewardConfig, RewardResult
    writes = False

    def check(self, conversation: list[Message]) -> None:
        check_scorable(self.encoder, conversation)

    def encode(self, rows: Sequence[Comparison], tally: Tally) -> Iterator[PreferenceGroup]:
        return preference_groups(rows, partial(data_sequences, self.encoder), tally)

    def run(self) -> dict[str, Any]:
        classifier = Classifier(self.model, self.dist, self.config, train=True)

        def loss(groups: list[PreferenceGroup], _: list[int]) -> Tensor:
            return preference_loss(classifier.outputs(sequences_of(groups))[:, 0], joined_wins(groups))[None]

        fit(classifier, self.splits.train, Objective(loss, divisor_for(self.splits.train)), self.config, self.stage)
        with working("reward: scoring held-out comparisons"):
            figures, notes = self._judge(classifier)
        with classifier.unsharded(saving=True):
            self.stage.save_model(lambda folder: save_model(classifier.loaded, self.encoder.tokenizer, folder, **notes))
        return figures

    def _judge(self, classifier: Classifier) -> tuple[dict[str, Any], dict[str, Any]]:
        """The result's figures, and what is kept beside the model."""
        size, score = self.config.eval_size, partial(classifier.map_sequences, classifier.outputs)
        validation, test = (
            scored(split[:size], score, self.dist) for split in (self.splits.validation, self.splits.test)
        )
        typical = validation or scored(self.splits.train[:CENTRING_ROWS], score, self.dist)
        temperature = fitted_temperature(Pairs.of(validation))
        calibration = {"temperature": temperature, "offset": float(np.concatenate([row[2] for row in typical]).mean())}
        longer = favours_longer(self.splits.train)
        figures = accuracy(Pairs.of(test).scaled(temperature), longer)
        # No temperature changes which reply wins, so validation pairs are as fair a test of that as any.
        pooled = accuracy(Pairs.of(validation + test), longer)
        verdict = {"beats_chance": pooled.get("low", 0) > 0.5, "beats_length": figures.get("lead_low", 0) > 0}
        held_out = {name: pooled.get(name) for name in ("accuracy", "low", "high", "pairs")} | verdict
        notes = {"chat": self.chat, "max_length": self.encoder.max_length, "calibration": calibration}
        return figures | calibration | verdict, notes | {"held_out": held_out}
