"""A run's methods beside each other: its SFT model, best-of-n, DPO and PPO, on the same held-out prompts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rlhf.config import DPOConfig, PPOConfig
from rlhf.console import say
from rlhf.data.read import Data, read_prompt_rows
from rlhf.errors import UserError
from rlhf.evaluation.compare import compare
from rlhf.evaluation.config import CompareConfig, MethodsConfig
from rlhf.jsonvalues import digest
from rlhf.models.folders import identity, resolve
from rlhf.models.tokenizers import load_encoder
from rlhf.rewards.scorer import Scorer, columns_for, fingerprints, versions
from rlhf.rewards.sources import ScorerLike, open_judge, open_rewards
from rlhf.runs.folder import StageFolder, stored_methods, write_methods
from rlhf.runs.results import methods_in_words, title_of

NO_SECOND_OPINION = (
    "The judge is the reward, which flatters the methods that optimise it. Set compare.judge for another."
)


@dataclass(frozen=True)
class Methods:
    """Making one checks the prompts, so that a mistake shows before any stage trains."""

    run: Path
    start: str  # the SFT model, or what stands in for it
    policies: Sequence[str]  # stages
    prompts: Data
    rewards: Sequence[ScorerLike]
    judge: ScorerLike | None
    config: MethodsConfig
    sampling: DPOConfig | PPOConfig

    def __post_init__(self) -> None:
        self._digest([each for each in (*self.rewards, self.judge) if isinstance(each, Scorer)])

    def compare(self) -> None:
        """Write methods.json, unless it is of these same models, prompts and settings."""
        rewards = open_rewards(self.rewards, self.sampling)
        judges = [open_judge(self.judge, self.sampling, self.prompts)] if self.judge else rewards
        models = {"SFT" if Path(self.start).parent == self.run / "sft" else "start": self.start}
        models |= {title_of(StageFolder(self.run / stage)): str(self.run / stage) for stage in self.policies}
        config = self._settings(bool(rewards))
        parts = [[identity(resolve(model)) for model in models.values()], fingerprints(rewards), fingerprints(judges)]
        settings = {name: value for name, value in asdict(config).items() if value or name != "chat_template_kwargs"}
        key = digest([*parts, settings, self._digest(rewards + judges)])
        version, stored = versions(rewards + judges), stored_methods(self.run)
        if not stored or stored["digest"] != key or stored.get("version", version) != version:
            metrics = self._metrics(models, rewards, judges, config)
            stored = write_methods(self.run, key, {"version": version} | metrics)
        say("compare: " + "\n  ".join(methods_in_words(stored)))

    def _metrics(
        self, models: dict[str, str], rewards: list[Scorer], judges: list[Scorer], config: CompareConfig
    ) -> dict[str, Any]:
        say(f"compare: {', '.join(models)}" + f" and the best of {config.best_of}" * bool(config.best_of))
        try:
            compared = compare(models, self.prompts, list(judges), config, rewards=rewards, running=self.sampling)
        except UserError as error:
            raise UserError(f"every stage is finished, but `compare` failed: {error}") from error
        metrics = compared.as_dict()
        if not self.judge:  # one note, in place of one for each method
            others = replace(compared, judge=compared.judge | {"trained_against": []}).notes
            metrics["notes"] = [NO_SECOND_OPINION, *others]
        if "dpo" in self.policies and (symptoms := StageFolder(self.run / "dpo").summary()["symptoms"]):
            metrics["notes"].insert(0, f"DPO's policy is unhealthy: {'; '.join(symptoms)}.")
        for row, seconds in zip(metrics["models"], self._seconds(rewards, config), strict=True):
            row["seconds"] = seconds
        return metrics

    def _digest(self, scorers: Sequence[Scorer]) -> str:
        rows = read_prompt_rows(self.prompts, chat=self.sampling.chat, wanted=columns_for(scorers))
        return digest([row.prompt, row.columns] for row in rows)

    def _settings(self, rewarded: bool) -> CompareConfig:
        sampling, tokens = self.sampling, self.sampling.max_new_tokens
        if isinstance(sampling, DPOConfig):
            tokens = sampling.reply_tokens(load_encoder(resolve(self.start), sampling.max_length).max_length)
        keys = ("temperature", "max_length", "seed", "system", "chat_template_kwargs")
        shared: dict[str, Any] = {key: getattr(sampling, key) for key in keys}
        own: dict[str, Any] = asdict(self.config) | ({} if rewarded else {"best_of": None})
        return CompareConfig(max_new_tokens=tokens, chat=sampling.chat, **shared, **own)

    def _seconds(self, rewards: Sequence[Scorer], config: CompareConfig) -> list[float]:
        """What each method trained for after SFT, with any reward model of this run's that it optimises."""
        folders = {StageFolder.holding(Path(model.name)).folder for scorer in rewards for model in scorer.models}
        reward_seconds = sum(StageFolder(folder).seconds for folder in folders if folder.parent == self.run.resolve())
        own = [StageFolder(self.run / stage).seconds + reward_seconds * (stage == "ppo") for stage in self.policies]
        return [0.0, *[reward_seconds] * bool(config.best_of), *own]
