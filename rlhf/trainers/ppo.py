"""PPO: sample replies, score them, and move the policy towards the better ones while it stays near the reference."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlhf.config import Guard, PPOConfig
from rlhf.console import say, say_once
from rlhf.data.read import Data
from rlhf.data.source import listed
from rlhf.data.splits import prefix_keys
from rlhf.engine.optimizer import Optimizer, ParameterGroup
from rlhf.errors import UserError
from rlhf.evaluation.evaluator import Evaluator
from rlhf.evaluation.held_out import HeldOutEvaluation
from rlhf.jsonvalues import digest
from rlhf.models.saving import Model
from rlhf.objectives.advantages import estimator_for
from rlhf.objectives.ppo import adapt_kl_coefficient, learning_rate_scale
from rlhf.rewards.checks import cautions, check_rewards
from rlhf.rewards.scorer import Scorer, columns_for, fingerprints, origins_of, versions
from rlhf.rewards.sources import ScorerLike, model_names, open_rewards
from rlhf.rewards.sources.function import PROGRESS
from rlhf.rollout.collect import Rollout, collect_rollout
from rlhf.rollout.sampler import SamplingParams
from rlhf.rollout.samplers import best_sampler
from rlhf.rollout.shaping import shape_rewards, shaping_for
from rlhf.runs.results.policy import PPOResult
from rlhf.trainers.base import RunContext, Trainer
from rlhf.trainers.critic import CRITICS, reward_model_for_critic
from rlhf.trainers.datasets import Prompts
from rlhf.trainers.guard import RewardHackingGuard, guard_prompts
from rlhf.trainers.loop import TrainingLoop, shuffled
from rlhf.trainers.policy_setup import PolicySetup, with_max_new_tokens
from rlhf.trainers.ppo_update import PPOModels, PPOUpdate
from rlhf.trainers.pretraining import PretrainingMix

SAMPLES_SAVED = 8
EMPTY_WARNING = 0.25
STILL_THINKING = (
    "they end within their reasoning. Raise ppo.max_new_tokens, or set chat_template_kwargs: {enable_thinking: false}."
)
REUSED_PROMPTS = "With no test prompts, the verdict is on those that chose the checkpoint, which flatters it."


class PPOTrainer(Trainer[PPOConfig, PPOResult]):
    """Call `train()`, or drive the loop yourself: `update(rollout())` as often as you like, then `save(folder)`.

    Args:
        rewards: Reward models, classifiers and functions(prompts, replies), each alone or as (reward, weight).
        reference: What the KL is measured from. Default: `model`.
        start: The untouched model, which the verdict also compares with. Default: the base under `model`'s adapter.
        judge: A scorer that is never trained against, for the guard and the verdict.
        pretrain_data: Plain text or demonstrations that each step also trains on, to limit forgetting.
    """

    name, config_type = "ppo", PPOConfig

    def __init__(
        self,
        model: Model,
        data: Data,
        config: PPOConfig | None = None,
        *,
        rewards: Sequence[ScorerLike],
        reference: Model | None = None,
        start: Model | None = None,
        judge: ScorerLike | None = None,
        pretrain_data: Data | None = None,
        output: str | os.PathLike | None = None,
        eval_data: Data | None = None,
        tokenizer: Any = None,
        context: RunContext | None = None,
    ) -> None:
        super().__init__(model, config, output, tokenizer, context)
        given = listed(rewards)
        if not given:
            raise UserError("PPO needs at least one reward: a reward model, a classifier or a function.")
        if self.config.prompts_per_iteration < self.dist.world_size:
            raise UserError(f"prompts_per_iteration must be at least the number of ranks, {self.dist.world_size}.")
        self.estimator = estimator_for(self.config)
        data = list(data) if isinstance(data, Iterator) else data  # a judge may look at its columns first
        self.given_rewards = [self.context.open(reward, self.config) for reward in given]
        self.setup = PolicySetup(self, reference, start, judge, tokenizer, data)
        self.ancestors += [self.setup.reference, *(name for each in self.given_rewards for name in model_names(each))]
        self.config = with_max_new_tokens(self)
        columns = columns_for(s for s in (*self.given_rewards, self.setup.given_judge) if isinstance(s, Scorer))
        prompts = Prompts(self.encoder, self.config, columns, max_new_tokens=self.config.reply_limit)
        self.prepare(prompts, data, eval_data)
        eval_keys = {*self.context.eval_keys, *self.data.eval_keys}
        self.mix = None
        if pretrain_data is not None:
            self.mix = PretrainingMix(pretrain_data, self.encoder, self.config, eval_keys)
        self._saved: set[Path] = set()
        self._warned = False
        self._reset()

    def rollout(self) -> Rollout:
        """Sample replies to the next prompts, and score them."""
        models, config, iteration = self.models, self.config, self.state["iteration"]
        PROGRESS.set((iteration, config.iterations))
        train, count = self.splits.train, config.prompts_per_iteration
        prompts = [train[index] for index in shuffled(len(train), config.seed, iteration * count, count)]
        hidden_states_from = models.critic.hidden_states_from if models.critic else None
        sources = models.sampler, models.reference, self.rewards, hidden_states_from
        with models.policy.unsharded():
            return self.dist.on_every_process(lambda: collect_rollout(*sources, prompts, iteration, config))

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Learn from the latest rollout, and return the iteration's metrics."""
        config, state, kl_coefficient = self.config, self.state, self.state["kl_coefficient"]
        if rollout.iteration != state["iteration"]:
            raise UserError("this rollout is from an earlier policy; call rollout() again after each update().")
        metrics = rollout.metrics() | {"kl_coefficient": kl_coefficient}
        shaping = shaping_for(rollout, metrics, state, replace(config, unfinished_penalty=self._penalty), self.chat)
        episodes = [shape_rewards(episode, shaping) for episode in rollout.episodes]
        metrics |= {"reward_scale": shaping.scale, "unfinished_penalty": shaping.unfinished_penalty}

        updates = rollout.iteration - config.critic_only_iterations  # that the policy has had
        train_policy, kl_so_far = updates >= 0, metrics["kl"] - state.setdefault("first_kl", metrics["kl"])
        if config.kl_per_iteration:
            self.models.optimizer.groups["policy"].scale = learning_rate_scale(
                kl_so_far, updates, config.kl_per_iteration
            )
        mix = self.mix if train_policy and config.pretrain_weight else None
        update = PPOUpdate(self.models, replace(rollout, episodes=episodes), shaping, config)
        metrics |= update.run(self.estimator, train_policy, mix)

        if config.kl.target and train_policy:
            state["kl_coefficient"] = adapt_kl_coefficient(kl_coefficient, metrics["kl"], config.kl.target)
        state["iteration"] += 1
        return metrics

    def run(self) -> dict[str, Any]:
        if self.state["iteration"]:
            raise UserError("this trainer has been updated by hand; use save(), or train() a new one.")
        judges = [self.setup.judge] if self.setup.judge else []
        Evaluator(judge=judges).try_out(self.splits.train[0])
        try:
            return self._train_and_evaluate(Evaluator(reward=self.rewards, judge=judges))
        except BaseException:
            self._reset()  # another train() resumes from the checkpoint
            raise

    def _train_and_evaluate(self, evaluator: Evaluator) -> dict[str, Any]:
        models, config = self.models, self.config
        params = SamplingParams(config.reply_limit, config.temperature)
        evaluation = HeldOutEvaluation(models.sampler, models.reference, evaluator, config.seed, params)
        guard = self._guard(config.guard, evaluation) if config.guard else None
        loop = TrainingLoop(self.stage, models.optimizer, config.iterations, self.state, selector=guard)
        loop.run(self._iterate, shown=("reward", "kl", "length"))
        guarded, remarks = guard and guard.finish(), cautions(self.rewards, self.setup.judge)
        self.save_model(models.policy, **self._metadata())
        if guard and self.splits.validation and not self.splits.test:
            remarks.append(REUSED_PROMPTS)
        _, metrics = self.setup.verdict(evaluation, self.splits.held_out[: config.eval_size], self.policy_config)
        metrics |= self.mix.perplexities(models.reference, models.policy) if self.mix else {}
        return metrics | {"guard": guarded, "cautions": remarks}

    def _guard(self, limits: Guard, evaluation: HeldOutEvaluation) -> RewardHackingGuard:
        return RewardHackingGuard(
            stage=self.stage,
            parameters=self.models.policy.named_parameters,
            steps=self.config.iterations,
            limits=limits,
            evaluate=partial(evaluation.for_guard, guard_prompts(self.splits, limits)),
            kl_target=self.config.kl.target,
            idle_steps=self.config.critic_only_iterations,
            unfinished_penalty=self._penalty or 0.0,
            penalty_in_deviations=self.config.normalize_rewards,
        )

    def _iterate(self, step: int) -> dict[str, float]:
        metrics = self.update(rollout := self.rollout())
        self.stage.append("samples", [{"step": step + 1, **record} for record in rollout.records()[:SAMPLES_SAVED]])
        if metrics["shortened"]:
            say_once("ppo: a reward model has no room for some prompts and replies; `shortened` counts them.")
        if metrics["empty"] > EMPTY_WARNING and not self._warned:
            self._warned = True
            thinking = any(episode.reply.reasoning and not episode.reply.shown for episode in rollout.episodes)
            advice = STILL_THINKING if thinking else "check that silence is not rewarded."
            say(f"ppo: {metrics['empty']:.0%} of the replies are empty; {advice}", "yellow")
        return metrics

    def save(self, folder: str | os.PathLike) -> None:
        """Write the policy as `update` has left it, to a new folder or over an earlier `save`."""
        if not self.state["iteration"]:
            raise UserError("this trainer has made no update to save. A finished stage's policy is `train().model`.")

        def write(path: Path) -> None:
            if path not in self._saved and path.exists() and (path.is_file() or any(path.iterdir())):
                raise UserError(f"{path} is not empty; save to a new folder.")
            self.write_model(self.models.policy, path, self._metadata())
            self._saved.add(path)

        with self.models.policy.unsharded(saving=True):
            self.dist.on_main_process(lambda: write(Path(folder).expanduser()))

    def _metadata(self) -> dict[str, Any]:
        sampling = {"temperature": self.config.temperature, "max_new_tokens": self.config.reply_limit}
        return {"sampling": sampling, "rewards": origins_of(self.rewards)}

    def _reset(self) -> None:
        # Checkpoints store each reward's mean in the first rollout as "centres".
        self.state: dict[str, Any] = {"iteration": 0, "kl_coefficient": self.config.kl.coefficient, "centres": {}}
        vars(self).pop("models", None)

    @property
    def _penalty(self) -> float | None:
        """A stage from before format 4 stored null for what was then the default: 1 for chat, and else 0."""
        if self.config.unfinished_penalty is None and self.stored.get("format") in (2, 3):
            return float(self.chat)
        return self.config.unfinished_penalty

    @cached_property
    def rewards(self) -> list[Scorer]:
        rewards = open_rewards(self.given_rewards, self.config)
        check_rewards(rewards, self.chat, self.config.require_useful_reward)
        return rewards

    @cached_property
    def models(self) -> PPOModels:
        """Loaded at their first use."""
        config, steps = self.config, self.config.epochs * self.config.minibatches
        reward_model = reward_model_for_critic(self.rewards, self.encoder)
        torch.manual_seed(config.seed)
        policy, reference = self.setup.load(self.policy_config)
        policy_steps = steps * (config.iterations - config.critic_only_iterations)
        groups = {"policy": ParameterGroup(policy, config.peak_learning_rate, policy_steps)}
        critic = None
        if config.critic in CRITICS:
            critic = CRITICS[config.critic](reference, self.model, reward_model, config)
            rate = critic.learning_rate if config.critic_learning_rate is None else config.critic_learning_rate
            groups["critic"] = ParameterGroup(critic, rate, steps * config.iterations)
        return PPOModels(policy, best_sampler(policy), reference, critic, Optimizer(self.dist, config, groups))

    def trained_on(self) -> np.ndarray:
        """The guard's prompts count too, because they choose the checkpoint."""
        prompts = guard_prompts(self.splits, self.config.guard) if self.config.guard else []
        keys = np.array([key for each in prompts for key in prefix_keys(each.prompt)], np.uint64)
        return np.concatenate([self.data.trained_on, keys, *([self.mix.data.trained_on] if self.mix else [])])

    def inputs(self) -> dict[str, Any]:
        own = {
            "rewards": digest(fingerprints(self.rewards)),
            "columns": self.data.columns,
            "pretraining data": self.mix and self.mix.data.digest,
            "rewards' code or commits": versions(self.rewards),
        }
        return super().inputs() | self.setup.inputs() | own
