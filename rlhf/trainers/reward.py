"""The reward model: fit Bradley-Terry scores to comparisons, then calibrate and test them on held-out ones."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rlhf.config import RewardConfig
from rlhf.console import working
from rlhf.data.read import Data
from rlhf.engine.classifier import Classifier
from rlhf.evaluation.accuracy import (
    Pairs,
    accuracy,
    favours_longer,
    fitted_temperature,
    scored_groups,
    validation_metrics,
)
from rlhf.evaluation.reward_probes import against_negatives, explained_by_length
from rlhf.models.saving import Model
from rlhf.objectives.preference import preference_loss
from rlhf.rewards.negatives import WithNegatives
from rlhf.rewards.preference_groups import PreferenceGroup, batch_wins, normaliser_for
from rlhf.runs.results.base import RewardResult
from rlhf.trainers.base import RunContext, Trainer
from rlhf.trainers.datasets import Comparisons
from rlhf.trainers.supervised import Objective, fit, lowest_loss, sequences_of

PROBED_ROWS = 128  # held-out rows whose preferred reply is set against synthetic negatives
CENTRING_ROWS = 256  # training rows whose mean score is the offset, if there is no validation data


class RewardTrainer(Trainer[RewardConfig, RewardResult]):
    """Trains a reward model on pairs, ties, rankings and repeated votes. `model` is a decoder or an encoder."""

    name, config_type = "reward", RewardConfig

    def __init__(
        self,
        model: Model,
        data: Data,
        config: RewardConfig | None = None,
        *,
        output: str | os.PathLike | None = None,
        eval_data: Data | None = None,
        tokenizer: Any = None,
        context: RunContext | None = None,
    ) -> None:
        super().__init__(model, config, output, tokenizer, context)
        self.prepare(Comparisons(self.encoder, self.config, for_reward_model=True), data, eval_data)

    def run(self) -> dict[str, Any]:
        config, train = self.config, self.splits.train
        model = Classifier(self.model, self.dist, config, train=True)

        def loss(groups: list[PreferenceGroup], _: list[int]) -> Tensor:
            return preference_loss(model.outputs(sequences_of(groups))[:, 0], batch_wins(groups))[None]

        def validate(groups: Sequence[PreferenceGroup]) -> dict[str, float]:
            """After calibration, which undoes the overconfidence that comes with training."""
            pairs = Pairs.of(scored_groups(groups, partial(model.map_sequences, model.outputs), self.dist))
            return validation_metrics(pairs.scaled(fitted_temperature(pairs)))

        weight = config.synthetic_negatives
        items = WithNegatives(train, self.encoder, weight, config.seed) if weight else train
        selector = lowest_loss(model, self.splits, config, self.stage, validate)
        checkpoint = fit(model, items, Objective(loss, normaliser_for(train)), config, self.stage, selector)
        with working("reward: scoring held-out comparisons"):
            metrics, metadata = self._calibrate_and_test(model)
            probed, score = self.splits.held_out[:PROBED_ROWS], partial(model.map_sequences, model.outputs)
            metrics["negatives"] = against_negatives(probed, self.encoder, score, self.dist)
        self.save_model(model, max_length=self.encoder.max_length, training_rows=len(train), **metadata)
        return metrics | {"checkpoint": checkpoint}

    def _calibrate_and_test(self, model: Classifier) -> tuple[dict[str, Any], dict[str, Any]]:
        """The result's metrics, and what is saved beside the model."""
        size, splits = self.config.eval_size, self.splits
        score = partial(scored_groups, score=partial(model.map_sequences, model.outputs), dist=self.dist)
        validation, test = score(splits.validation[:size]), score(splits.test[:size])
        typical = np.concatenate([scores for *_, scores in validation or score(splits.train[:CENTRING_ROWS])])
        calibration = {"temperature": fitted_temperature(Pairs.of(validation)), "offset": float(typical.mean())}
        longer = favours_longer(splits.train)
        metrics = accuracy(Pairs.of(test).scaled(calibration["temperature"]), longer)
        # No temperature changes which reply wins, so validation pairs are as fair a test of that as any.
        pooled = accuracy(Pairs.of(validation + test), longer)
        verdict = {"beats_chance": pooled.get("low", 0) > 0.5, "beats_length": metrics.get("lead_low", 0) > 0}
        held_out = {name: pooled.get(name) for name in ("accuracy", "low", "high", "pairs")} | verdict
        metrics["explained_by_length"] = explained_by_length(Pairs.of(test))
        return metrics | calibration | verdict, {"calibration": calibration, "held_out": held_out}
