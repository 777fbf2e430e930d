"""What surrounds every algorithm: checking the model and the data, claiming the folder, and returning a result."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlhf.config import SharedConfig, StageConfig
from rlhf.console import say, working
from rlhf.data.read import Data
from rlhf.data.splits import SeenPrompts
from rlhf.data.template_edits import for_generation, without_date
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.network import Network
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.models.classes import FORMAT_2_WEIGHTS
from rlhf.models.folders import identity, pinned, read_config, split_revision
from rlhf.models.lineage import save_seen, seen_by
from rlhf.models.preflight import check_is_language_model, check_targets, check_weights
from rlhf.models.quantized import library
from rlhf.models.saving import Model, resolve_or_save
from rlhf.models.tokenizers import encoder_for
from rlhf.rewards.sources import ScorerLike, model_names, open_judge, open_scorer
from rlhf.runs.fingerprint import why_not_extended
from rlhf.runs.folder import StageFolder
from rlhf.runs.migrations import stored_defaults
from rlhf.runs.results import RESULTS
from rlhf.runs.results.base import Result
from rlhf.runs.writer import StageWriter
from rlhf.trainers.datasets import Dataset
from rlhf.trainers.preparation import Preparation
from rlhf.trainers.trackers import check_trackers, tracking


@dataclass(frozen=True)
class RunContext:
    """What a recipe tells a trainer about the run's other stages, which it checks before any of them trains."""

    eval_keys: Collection[int] = ()  # the `prefix_keys` of every stage's eval_data, to keep out of training
    seen: SeenPrompts | None = None  # what earlier models train on, to keep out of the test. Default: what they record
    stored: Mapping[str, Any] | None = None  # settings that fix defaults, such as a Hub commit. Default: the output's
    pending: Mapping[str, str] = field(default_factory=dict)  # models still to be trained, and what each starts from
    reply_limit: int | None = None  # the default max_new_tokens, where the model does not record one yet

    def open(self, reward: ScorerLike, config: SharedConfig) -> ScorerLike:
        """Open it now, to find mistakes early, unless its model is still to be trained."""
        return reward if self.pending.keys() & model_names(reward) else open_scorer(reward, config)

    def open_judge(self, judge: ScorerLike, config: SharedConfig, prompts: Data) -> ScorerLike:
        return judge if self.pending.keys() & model_names(judge) else open_judge(judge, config, prompts)


class Trainer[C: StageConfig, R: Result](ABC):
    """Making a trainer reads and checks its data. Weights load only when it trains.

    Args:
        model: A Hub name, a model's or a stage's folder, or a loaded model, which is left unchanged.
        data: A path, a `DataSource`, a list of dicts or a `datasets.Dataset`.
        config: The stage's settings.
        output: The stage's folder. Default: runs/<stage>.
        eval_data: What the stage is evaluated on, in place of the run's test split.
        tokenizer: A tokenizer or its name, for a model that does not come with one.
    """

    name: str
    config_type: type[C]

    def __init__(self, model: Model, config: C | None, output: Any, tokenizer: Any, context: RunContext | None) -> None:
        self.config: C = config or self.config_type()
        if not isinstance(self.config, self.config_type):
            raise UserError(f"{type(self).__name__} takes a {self.config_type.__name__}, not {type(config).__name__}.")
        self.dist, self.context = DistributedContext(self.config.precision), context or RunContext()
        self.stage = StageWriter(self.name, Path(output or f"runs/{self.name}").expanduser(), self.dist.on_main_process)
        self.stored = self.context.stored or self.dist.on_main_process(self.stage.settings_if_begun)
        self.given_config, self.config = (
            self.config,
            replace(self.config, **stored_defaults(self.config, self.stored, self.name)),
        )
        self.commits: dict[str, str] = {}
        self.model = self.pin(resolve_or_save(model, tokenizer, self.stage.inputs))
        self.stand_in = self.pin(self.context.pending.get(self.model, self.model))  # of the same shape and tokenizer
        self.ancestors = [self.model]  # the models that shape the result
        check_trackers(self.config.trackers)
        if self.config.quantize:
            library()
        check_weights(self.stand_in)
        check_targets(self.stand_in, self.config.lora)
        if generates := self.name != "reward":
            check_is_language_model(self.stand_in)
        day = self.config.template_date or self.dist.on_main_process(lambda: self.stage.template_date)
        self.config = replace(self.config, template_date=day or self.dist.on_main_process(date.today).isoformat())
        self.config = self.config.with_defaults(read_config(self.stand_in).get_text_config().hidden_size)
        self.encoder = encoder_for(self.stand_in, self.config, tokenizer, generates=generates)

    def prepare(self, dataset: Dataset, data: Data, eval_data: Data | None) -> None:
        """Read, split and tokenise the data."""
        seen, format_2 = self.context.seen or seen_by(*self.ancestors), self.stored.get("format") == 2
        with working(f"{self.name}: reading the data"):
            preparation = Preparation(self.name, dataset, data, eval_data, self.context.eval_keys, seen, format_2)
            self.data = preparation.result()
        self.splits, self.chat = self.data.splits, self.data.chat
        say(f"{self.name} data: {self.data.description}")

    @abstractmethod
    def run(self) -> dict[str, Any]:
        """The algorithm: train, save the model, and return the result's own fields."""

    def train(self, extends: str | os.PathLike | None = None) -> R:
        """Run the stage, or what is left of it. A finished stage is not run again.

        `extends` is a finished stage with fewer epochs or iterations, to train further from. It is left as it is.
        """
        source = None if extends is None else StageFolder(Path(extends).expanduser())
        if source:
            if source.folder.resolve() == self.stage.folder.resolve():
                raise UserError(f"an extension leaves {source.folder} as it is, so give it another output.")
            self.stored = source.settings_if_begun()
            self.config = replace(self.config, **stored_defaults(self.given_config, self.stored, self.name))
            self.check_extends(source)
        with self.dist.exit_on_local_error(), self.stage.claimed(self.fingerprint()):
            if source:
                self.stage.extend(source)
            if self.stage.finished:
                say(f"{self.name}: already finished in {self.stage.folder}.")
            else:
                self._run_and_finish()
            result: Any = RESULTS[self.name].of(self.stage)
        say("\n".join([*result.examples_shown(), f"{self.name}: " + "\n  ".join(result.findings())]))
        return result

    def _run_and_finish(self) -> None:
        start, on_cpu = time.perf_counter(), self.dist.device.type == "cpu"
        torch.manual_seed(self.config.seed)  # before any new weight is made
        token = FORMAT_2_WEIGHTS.set(self.stage.settings()["format"] == 2)
        try:
            with tracking(self.config.trackers, self.stage, on_cpu) as self.stage.track, torch.enable_grad():
                metrics = self.run()
        finally:
            FORMAT_2_WEIGHTS.reset(token)
        if any(isinstance(value, float) and not math.isfinite(value) for value in metrics.values()):
            raise UserError(
                f"{self.name} diverged: its held-out metrics are not finite. Lower learning_rate and redo it."
            )
        summary = metrics | {"data": self.data.summary, "seconds": time.perf_counter() - start}
        self.stage.finish(summary, self.trained_on())

    def save_model(self, network: Network, **metadata: Any) -> None:
        """As the stage's model. The metadata goes into its rlhf.json."""
        with network.unsharded(saving=True):
            self.stage.save_model(lambda folder: self.write_model(network, folder, metadata))

    def write_model(self, network: Network, folder: Path, metadata: dict[str, Any]) -> None:
        network.save(self.encoder.tokenizer, folder, chat=self.chat, **metadata)
        save_seen(SeenPrompts(frozenset(self.trained_on().tolist())) | seen_by(*self.ancestors), folder)

    @property
    def policy_config(self) -> C:
        """Rows that are messages end as the template ends them, whatever `chat` says about plain questions."""
        return replace(self.config, chat=self.config.chat or self.chat)

    def pin(self, name: str) -> str:
        """A Hub model's name with the commit that this stage began on, or else with its present one."""
        if Path(name).is_absolute() or name in self.commits.values():
            return name
        self.commits[name] = self.stored.get("commits", {}).get(name) or self.dist.on_main_process(lambda: pinned(name))
        return self.commits[name]

    def trained_on(self) -> np.ndarray:
        """The prefix keys of the prompts that this stage learns from."""
        return self.data.trained_on

    def inputs(self) -> dict[str, Any]:
        """Digests of all that the result depends on, besides the settings."""
        dated = self.encoder.tokenizer.chat_template and for_generation(self.encoder.tokenizer.chat_template)
        template = dated and without_date(dated)
        return {
            "model": identity(self.model),
            "model's commit": split_revision(self.model)[1],
            "data": self.data.digest,
            "data's other fields": self.data.fields,
            "chat template": digest([template]),
            "template_date": digest([dated]) if dated != template else None,
        }

    def fingerprint(self) -> dict[str, Any]:
        """As settings.json holds it. The data's summary is there for the report of an unfinished stage."""
        parts = {"config": asdict(self.config), "inputs": self.inputs(), "data": self.data.summary}
        return json.loads(json.dumps(parts | {"commits": self.commits}))

    def check_extends(self, source: StageFolder) -> None:
        if reason := why_not_extended(self.name, source, self.fingerprint()):
            raise UserError(f"{source.folder} cannot be extended: {reason}.")
