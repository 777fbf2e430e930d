"""PPO: sample replies, score them, and move the policy towards the better ones while it stays near the reference."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlhf.config import Guard, PPOConfig
from rlhf.console import say, say_once
from rlhf.data.encoding import EncodedPrompt, TokenSequence
from rlhf.data.io.arrow import CachedRow
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data, read_prompt_rows
from rlhf.data.records import PromptRow
from rlhf.data.reward_columns import RewardColumns
from rlhf.data.splits import Keys, prefix_keys
from rlhf.data.tally import Tally
from rlhf.engine.optimizer import Optimizer, ParameterGroup
from rlhf.errors import UserError
from rlhf.evaluation.evaluator import Evaluator, figures
from rlhf.jsonvalues import digest
from rlhf.models.saving import Model
from rlhf.objectives.estimators import estimator_of
from rlhf.objectives.ppo import adapted_coefficient, kl_costs
from rlhf.rewards.checks import cautions, check_rewards
from rlhf.rewards.scorer import Term, fingerprints, origins_of, probe, versions, wanted_by
from rlhf.rewards.sources import RewardLike, models_in, opened_early, terms_of
from rlhf.rewards.sources.function import PROGRESS
from rlhf.rollout.collect import Rollout, collect, described
from rlhf.rollout.sampler import Stream
from rlhf.runs.ppo_result import PPOResult
from rlhf.trainers.critics import CRITICS, guide_among
from rlhf.trainers.guard import GuardWatcher, watched_prompts
from rlhf.trainers.loop import run_steps, shuffled
from rlhf.trainers.policy import PolicyTrainer
from rlhf.trainers.ppo_update import Roles, Update
from rlhf.trainers.pretraining import Pretraining

SAMPLES_SAVED = 8
EMPTY_WARNING = 0.25
STILL_THINKING = (
    "they end within their reasoning. Raise ppo.max_new_tokens, or set chat_template_kwargs: {enable_thinking: false}."
)
REUSED_PROMPTS = "With no test prompts, the verdict is on those that chose the checkpoint, which flatters it."


class PPOTrainer(PolicyTrainer[PPOConfig, EncodedPrompt, PPOResult]):
    """Call `train()`, or drive the loop yourself: `update(rollout())` as often as you like, then `save(folder)`.

    Args:
        rewards: Reward models, classifiers and functions(prompts, replies), each alone or as (reward, weight).
        pretrain_data: Plain text or demonstrations that each step also imitates, to limit forgetting.
        options: `reference`, `judge`, `output`, `eval_data` and the others that every trainer takes.
    """

    name, config_type, result_type = "ppo", PPOConfig, PPOResult
    read = staticmethod(read_prompt_rows)

    def __init__(
        self,
        model: Model,
        data: Data,
        config: PPOConfig | None = None,
        *,
        rewards: Sequence[RewardLike],
        pretrain_data: Data | None = None,
        **options: Any,
    ) -> None:
        given: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        if not given:
            raise UserError("PPO needs at least one reward: a reward model, a classifier or a function.")
        self._rewards = [opened_early(reward, config or PPOConfig()) for reward in given]
        self._saved: set[Path] = set()
        super().__init__(model, data, config, **options)
        if self.config.prompts_per_iteration < self.dist.world_size:
            raise UserError(f"prompts_per_iteration must be at least the number of ranks, {self.dist.world_size}.")
        estimator_of(self.config)
        self.pretraining = None
        if pretrain_data is not None:
            judged = {*options.get("judged", ()), *self.prepared.judged_on}
            self.pretraining = Pretraining(pretrain_data, self.encoder, self.config, judged)
        self._start_afresh()

    @staticmethod
    def keys(row: PromptRow) -> Keys:
        return prefix_keys(row.prompt)

    @property
    def wanted(self) -> RewardColumns:
        return wanted_by(each for each in (*self._rewards, self._judge) if isinstance(each, Term))

    def other_ancestors(self) -> list[str]:
        return super().other_ancestors() + [name for reward in self._rewards for name in models_in(reward)]

    def _start_afresh(self) -> None:
        # `centres` are each reward's mean in the first rollout. Less these, no reward's offset matters.
        self.state: dict[str, Any] = {"iteration": 0, "kl_coefficient": self.config.kl.coefficient, "centres": {}}
        self._warned = False
        vars(self).pop("roles", None)

    def encode(self, rows: Sequence[PromptRow], tally: Tally) -> Iterator[EncodedPrompt]:
        if self.config.reply_limit >= self.encoder.max_length:
            raise UserError(f"ppo.max_new_tokens leaves no room for a prompt in {self.encoder.max_length} tokens.")
        seen = set()
        for row in rows:
            ids, shortened = self.encoder.fit_prompt(row.prompt, self.config.reply_limit)
            if ids is None or prompt_key(row.prompt) in seen:
                tally.drop("repeated prompt" if ids else "no room for max_new_tokens within max_length")
            else:
                seen.add(prompt_key(row.prompt))
                tally.shortened += shortened
                tally.noted.update(self.encoder.remarks(row.prompt))
                yield EncodedPrompt(row.prompt, ids, row.columns)

    @staticmethod
    def shelved(item: EncodedPrompt) -> CachedRow:
        return [TokenSequence.of_completion(item.ids, [])], (item.prompt, item.columns)

    @staticmethod
    def unshelved(sequences: list[TokenSequence], rest: Any) -> EncodedPrompt:
        return EncodedPrompt(rest[0], sequences[0].ids.tolist(), rest[1])

    def rollout(self) -> Rollout:
        """Sample replies to the next prompts, and score them."""
        roles, config, iteration = self.roles, self.config, self.state["iteration"]
        PROGRESS.set((iteration, config.iterations))
        count = config.prompts_per_iteration
        chosen = [
            self.splits.train[at] for at in shuffled(len(self.splits.train), config.seed, iteration * count, count)
        ]
        sources = roles.policy, roles.reference, self.terms, roles.critic.guide if roles.critic else None
        with roles.policy.unsharded():
            return self.dist.on_every_process(lambda: collect(*sources, chosen, iteration, config))

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Learn from the latest rollout, and return the iteration's metrics."""
        roles, config, state = self.roles, self.config, self.state
        if rollout.iteration != state["iteration"]:
            raise UserError("this rollout is from an earlier policy; call rollout() again after each update().")
        metrics = described(rollout, self.dist, config) | {"kl_coefficient": state["kl_coefficient"]}
        centres = state["centres"] = state["centres"] or {name: metrics[f"reward/{name}"] for name in rollout.terms}
        scores = rollout.scores - sum(term.weight * centres[term.name] for term in self.terms)
        scores -= self._unfinished_penalty * ~rollout.finished
        costs = kl_costs(rollout.log_ratios, rollout.mask, state["kl_coefficient"])

        train_policy = rollout.iteration >= config.warmup_iterations
        mix = self.pretraining if train_policy and config.pretrain_weight else None
        metrics |= Update(roles, rollout, scores, costs, centres, config).run(train_policy, mix)

        if config.kl.target and train_policy:
            state["kl_coefficient"] = adapted_coefficient(state["kl_coefficient"], metrics["kl"], config.kl.target)
        state["iteration"] += 1
        return metrics

    def save(self, folder: str | os.PathLike) -> None:
        """Write the policy as `update` has left it, to a new folder or over an earlier `save`."""
        if not self.state["iteration"]:
            raise UserError("this trainer has made no update to save. A finished stage's policy is `train().model`.")
        with self.roles.policy.unsharded(saving=True):
            self.dist.on_main_process(lambda: self._save(Path(folder).expanduser()))

    def _save(self, folder: Path) -> None:
        if folder not in self._saved and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty; save to a new folder.")
        self._write_policy(folder)
        self.save_lineage(folder)
        self._saved.add(folder)

    def run(self) -> dict[str, Any]:
        if self.state["iteration"]:
            raise UserError("this trainer has been updated by hand; use save(), or train() a new one.")
        probe(filter(None, [self.judge]), self.splits.train[0].prompt, self.splits.train[0].columns)
        try:
            return self._train_and_judge()
        except BaseException:
            self._start_afresh()  # another train() goes on from the checkpoint
            raise

    def _train_and_judge(self) -> dict[str, Any]:
        roles, config = self.roles, self.config
        examiner = Evaluator(
            roles.reference, self.terms, self.judge, config.seed, config.reply_limit, config.temperature
        )
        watch = self._watch(config.guard, examiner) if config.guard else None
        run_steps(self.stage, roles.optimizer, config.iterations, self._iterate, self.state, watch)
        guarded = watch.finish() if watch else None
        with roles.policy.unsharded(saving=True):
            self.stage.save_model(self._write_policy)
        remarks = cautions(self.terms, self.judge)
        if guarded and self.splits.validation and not self.splits.test:
            remarks.append(REUSED_PROMPTS)
        found = figures(examiner.verdict(roles.policy, self.splits.held_out[: config.eval_size], self.stage))
        found |= self.pretraining.figures(roles.reference, roles.policy) if self.pretraining else {}
        return found | {"guard": guarded, "cautions": remarks}

    def _watch(self, limits: Guard, examiner: Evaluator) -> GuardWatcher:
        policy = self.roles.policy
        answer = partial(examiner.replies, policy, watched_prompts(self.splits, limits), [Stream.CHECKS])
        return GuardWatcher(limits, self.config, self.stage, policy.named_parameters, answer, self._unfinished_penalty)

    def shaped_by(self) -> np.ndarray:
        """The guard's prompts too, since they choose the checkpoint."""
        watched = watched_prompts(self.splits, self.config.guard) if self.config.guard else []
        keys = [super().shaped_by(), np.array([key for each in watched for key in prefix_keys(each.prompt)], np.uint64)]
        return np.concatenate(keys + ([self.pretraining.prepared.trained_on] if self.pretraining else []))

    def _write_policy(self, folder: Path) -> None:
        sampling = {"temperature": self.config.temperature, "max_new_tokens": self.config.reply_limit}
        self.roles.policy.save(folder, chat=self.chat, sampling=sampling, rewards=origins_of(self.terms))

    def _iterate(self, step: int) -> dict[str, float]:
        rollout = self.rollout()
        records = rollout.records()[:: self.config.samples_per_prompt][:SAMPLES_SAVED]
        metrics = self.update(rollout)
        self.stage.append("samples.jsonl", [{"step": step + 1, **record} for record in records])
        if metrics["shortened"]:
            say_once("ppo: a reward model has no room for some prompts and replies; `shortened` counts them.")
        if metrics["empty"] > EMPTY_WARNING and not self._warned:
            self._warned = True
            thinking = any(reply.reasoning and not reply.shown for reply in rollout.parsed)
            advice = STILL_THINKING if thinking else "check that silence is not rewarded."
            say(f"ppo: {metrics['empty']:.0%} of the replies are empty; {advice}", "yellow")
        return metrics

    @property
    def _unfinished_penalty(self) -> float:
        return float(self.chat) if self.config.unfinished_penalty is None else self.config.unfinished_penalty

    def inputs(self) -> dict[str, Any]:
        mixed = {"pretraining data": self.pretraining and self.pretraining.prepared.digest}
        mixed |= {"rewards' code or commits": versions(self.terms)}
        return (
            super().inputs() | {"rewards": digest(fingerprints(self.terms)), "columns": self.prepared.columns} | mixed
        )

    @cached_property
    def terms(self) -> list[Term]:
        terms = terms_of(self._rewards, self.config)
        check_rewards(terms, self.chat, self.config.require_useful_reward)
        return terms

    @cached_property
    def roles(self) -> Roles:
        """The models, loaded at their first use."""
        config, steps = self.config, self.config.epochs * self.config.minibatches
        guide = guide_among(self.terms, self.encoder)
        torch.manual_seed(config.seed)
        policy, reference = self.load()
        policy_steps = steps * (config.iterations - config.warmup_iterations)
        parts = {
            "policy": ParameterGroup(
                policy.named_parameters, config.peak_learning_rate, policy_steps, policy.loss_scale
            )
        }
        critic = None
        if config.critic in CRITICS:
            critic = CRITICS[config.critic](reference, self.model, guide, config)
            rate = critic.rate if config.critic_learning_rate is None else config.critic_learning_rate
            parts["critic"] = ParameterGroup(
                critic.named_parameters, rate, steps * config.iterations, critic.loss_scale
            )
        return Roles(policy, reference, critic, Optimizer(self.dist, config, parts))
