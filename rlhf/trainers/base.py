"""What every trainer does around its algorithm: check the data, claim the folder, and hand back a result."""

import json
import math
import os
import time
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlhf.config import StageConfig
from rlhf.console import say, working
from rlhf.data.read import Data
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.data.splits import Seen
from rlhf.data.template_edits import for_writing, without_date
from rlhf.engine.distributed import DistributedContext
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.models.classes import FORMAT_2_WEIGHTS
from rlhf.models.folders import identity, pinned, split_revision
from rlhf.models.lineage import save_seen, seen_by
from rlhf.models.preflight import check_targets, check_weights, check_writes
from rlhf.models.quantized import library
from rlhf.models.saving import Model, by_name
from rlhf.models.tokenizers import encoder_for
from rlhf.runs.fingerprint import why_not_extended
from rlhf.runs.folder import StageFolder
from rlhf.runs.results import Result
from rlhf.runs.writer import INPUTS, Stage
from rlhf.trainers.preparation import Encodes, Preparation
from rlhf.trainers.trackers import check_trackers


class Trainer[C: StageConfig, Item, R: Result](Encodes[Item]):
    """Making a trainer reads and checks its data. Weights load only when it trains.

    Args:
        model: A Hub name, a model's or a stage's folder, or a loaded model, which is left unchanged.
        data: A path, a `DataSource`, a list of dicts or a `datasets.Dataset`.
        config: The stage's settings.
        output: The stage's folder. Default: runs/<stage>.
        eval_data: What the stage is judged on, in place of the run's test split.
        tokenizer: A tokenizer or its name, for a model that does not come with one.
        judged: `prefix_keys` of prompts that other stages are judged on, to keep out of training.
        seen: What earlier models were trained on, to keep out of the test. Default: what the given ones record.
        earlier: The stored settings that fix what is left open here, such as a Hub commit. Default: `output`'s own.
        stand_in: A model of the same shape and tokenizer, to check the data with before `model` exists.
    """

    writes = True  # whether the model writes replies, or only reads them
    config: C
    config_type: type[C]
    result_type: type[R]

    def __init__(
        self,
        model: Model,
        data: Data,
        config: C | None = None,
        *,
        output: str | os.PathLike | None = None,
        eval_data: Data | None = None,
        tokenizer: Any = None,
        judged: Collection[int] = (),
        seen: Seen | None = None,
        earlier: Mapping[str, Any] | None = None,
        stand_in: str | None = None,
    ) -> None:
        self.config = config or self.config_type()
        if not isinstance(self.config, self.config_type):
            raise UserError(f"{type(self).__name__} takes a {self.config_type.__name__}, not {type(config).__name__}.")
        self.dist = DistributedContext(self.config.precision)
        self.stage = Stage(self.name, Path(output or f"runs/{self.name}").expanduser(), self.dist)
        self.earlier = self.dist.on_main_process(self.stage.begun_with) if earlier is None else earlier
        self.commits: dict[str, str] = {}
        self.model = self.pin(by_name(model, tokenizer, self.stage.folder / INPUTS))
        known = self.pin(stand_in) if stand_in else self.model
        check_trackers(self.config.trackers)
        if self.config.quantize:
            library()
        check_weights(known)
        check_targets(known, self.config.lora)
        if self.writes:
            check_writes(known)
        day = self.dist.on_main_process(
            lambda: self.config.template_date or self.stage.template_date or str(date.today())
        )
        self.config = replace(self.config, template_date=day)
        self.encoder = encoder_for(known, self.config, tokenizer, writes=self.writes)
        self.complete_config(known)
        seen = seen_by(known, *self.other_ancestors()) if seen is None else seen
        by_first_turn = self.earlier.get("format") == 2
        with working(f"{self.name}: reading the data"):
            self.prepared = Preparation(self, data, eval_data, judged, self.wanted, seen, by_first_turn).result()
        self.splits, self.chat, self.data_summary = self.prepared.splits, self.prepared.chat, self.prepared.summary
        say(f"{self.name} data: {self.prepared.account}")

    @property
    def policy_config(self) -> C:
        """Rows that are messages end as the template ends them, whatever `chat` says of plain questions."""
        return replace(self.config, chat=self.config.chat or self.chat)

    def pin(self, name: str) -> str:
        """A Hub model's name with the commit that this stage began on, or else with its present one."""
        if Path(name).is_absolute():
            return name
        self.commits[name] = self.earlier.get("commits", {}).get(name) or self.dist.on_main_process(
            lambda: pinned(name)
        )
        return self.commits[name]

    def complete_config(self, start: str) -> None:
        """Fill in the settings whose defaults depend on the model."""

    def other_ancestors(self) -> list[str]:
        """Beside its start, the models that will shape this one."""
        return []

    @abstractmethod
    def run(self) -> dict[str, Any]:
        """Train, save the model and return the result's own fields."""

    @property
    def wanted(self) -> RewardColumns:
        """The columns that are read beside the prompts."""
        return NO_COLUMNS

    def shaped_by(self) -> np.ndarray:
        """The prefix keys of the prompts that this stage learns from."""
        return self.prepared.trained_on

    def save_lineage(self, folder: Path) -> None:
        own = Seen(frozenset(self.shaped_by().tolist()))
        save_seen(own | seen_by(self.model, *self.other_ancestors()), folder)

    def inputs(self) -> dict[str, Any]:
        """What, beside the settings, makes this run the one that it is."""
        dated = self.encoder.tokenizer.chat_template and for_writing(self.encoder.tokenizer.chat_template)
        template = dated and without_date(dated)
        data = {"data": self.prepared.digest, "data's other fields": self.prepared.fields}
        return {
            "model": identity(self.model),
            "model's commit": split_revision(self.model)[1],
            **data,
            "chat template": digest([template]),
            "template_date": digest([dated]) if dated != template else None,
        }

    def fingerprint(self) -> dict[str, Any]:
        """As settings.json holds it. The account of the data is there for the report of an unfinished stage."""
        return json.loads(
            json.dumps(
                {
                    "config": asdict(self.config),
                    "inputs": self.inputs(),
                    "data": self.data_summary,
                    "commits": self.commits,
                }
            )
        )

    def check_extends(self, source: StageFolder) -> None:
        if reason := why_not_extended(self.name, source, self.fingerprint()):
            raise UserError(f"{source.folder} cannot be extended: {reason}.")

    def train(self, extends: str | os.PathLike | None = None) -> R:
        """Run the stage, or what is left of it. A finished stage is not run again.

        `extends` is the folder of a finished stage with fewer epochs or iterations, to go on from. It is left as it is.
        """
        source = None if extends is None else StageFolder(Path(extends).expanduser())
        if source:
            if source.folder.resolve() == self.stage.folder.resolve():
                raise UserError(f"an extension leaves {source.folder} as it is, so give it another output.")
            self.check_extends(source)
        with self.dist.exit_on_local_error(), self.stage.claimed(self.fingerprint()):
            if source:
                self.stage.take_over(source)
            if self.stage.finished:
                say(f"{self.name}: already finished in {self.stage.folder}.")
            else:
                start = time.perf_counter()
                torch.manual_seed(self.config.seed)  # before any new weight is made
                token = FORMAT_2_WEIGHTS.set(self.stage.settings()["format"] == 2)
                try:
                    with self.stage.tracked(self.config.trackers), torch.enable_grad():  # whatever the caller's mode
                        figures = self.run()
                finally:
                    FORMAT_2_WEIGHTS.reset(token)
                if any(isinstance(figure, float) and not math.isfinite(figure) for figure in figures.values()):
                    raise UserError(
                        f"{self.name} diverged: its held-out figures are not finite. Lower learning_rate and redo it."
                    )
                summary = {**figures, "data": self.data_summary, "seconds": time.perf_counter() - start}
                self.stage.add_to_model(self.save_lineage)
                self.stage.finish(summary, self.shaped_by())
            result = self.result_type.of(self.stage)
        say("\n".join([*result.examples_shown(), f"{self.name}: " + "\n  ".join(result.findings())]))
        return result
