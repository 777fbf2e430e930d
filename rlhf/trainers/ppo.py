"""PPO: sample replies, score them, and move the policy towards the better ones while it stays near the reference."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlhf.config import Guard, PPOConfig
from rlhf.console import say, working
from rlhf.data.encoding import Passage
from rlhf.data.messages import prompt_key
from rlhf.data.read import Data, read_prompts
from rlhf.data.records import Prompt
from rlhf.data.shelf import Shelved
from rlhf.data.splits import split_key
from rlhf.data.tally import Tally
from rlhf.engine.loop import run_steps, shuffled
from rlhf.engine.optimizer import Optimizer, Part
from rlhf.engine.policy import Policy
from rlhf.engine.sampler import Stream
from rlhf.engine.stage import INPUTS, digest
from rlhf.errors import UserError
from rlhf.evaluation.departures import departures
from rlhf.evaluation.held_out import Examiner, figures
from rlhf.evaluation.ppo_result import PPOResult
from rlhf.models.folders import identity, read_config
from rlhf.models.preflight import check_weights, check_writes
from rlhf.models.saving import Model, by_name
from rlhf.models.tokenizers import load_tokenizer
from rlhf.objectives.ppo import adapted_coefficient, token_rewards
from rlhf.rewards.weighted import RewardLike, Term, term_of, terms_of
from rlhf.stored import StoredStage
from rlhf.trainers.base import Trainer
from rlhf.trainers.critics import CRITICS, Critic
from rlhf.trainers.fitness import cautions, check_rewards
from rlhf.trainers.guard import Watch, watched_prompts
from rlhf.trainers.migration import as_in_format_1
from rlhf.trainers.rollout import Rollout, collect
from rlhf.trainers.update import Update

SAMPLES_SAVED, EXAMPLES_SHOWN = 8, 5
EMPTY_WARNING = 0.25
REUSED_PROMPTS = "With no test prompts, the verdict is on those that chose the checkpoint, which flatters it."


@dataclass(frozen=True)
class Roles:
    policy: Policy
    reference: Policy
    critic: Critic
    optimizer: Optimizer


class PPOTrainer(Trainer[PPOConfig, tuple[Prompt, list[int]], PPOResult]):
    """Call `train()`, or drive the loop yourself: `update(rollout())` as often as you like, then `save(folder)`.

    Args:
        rewards: Reward models, classifiers and functions(prompts, replies), each alone or as (reward, weight).
        reference: What the KL is measured from. Default: `model`.
        judge: A reward that is never trained against, for the guard and a second verdict.
        reference_stand_in: As `stand_in`, for a reference that does not exist yet.
        options: `output`, `eval_data` and the others that every trainer takes.
    """

    name, config_type, result_type = "ppo", PPOConfig, PPOResult
    read = staticmethod(read_prompts)
    key = staticmethod(split_key)

    def __init__(
        self,
        model: Model,
        data: Data,
        config: PPOConfig | None = None,
        *,
        rewards: Iterable[RewardLike],
        reference: Model | None = None,
        judge: RewardLike | None = None,
        reference_stand_in: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, data, config, **options)
        width = read_config(options.get("stand_in") or self.model).get_text_config().hidden_size
        self._given, self.config = (
            self.config,
            replace(self.config, learning_rate=self.config.rate_at(width, self.chat)),
        )
        self._rewards: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        self._judge = judge
        self._saved: set[Path] = set()
        inputs = self.stage.folder / INPUTS
        self.reference = self.model if reference is None else by_name(reference, options.get("tokenizer"), inputs)
        if self.config.prompts_per_iteration < self.machine.ranks:
            raise UserError(f"prompts_per_iteration must be at least the number of ranks, {self.machine.ranks}.")
        if self.reference != self.model:
            self._check_reference(reference_stand_in or self.reference)
        self._start_afresh()

    def go_on_from(self, stage: StoredStage) -> None:
        stored = stage.settings() if stage.has_begun and stage.kind == self.name else {}
        if stored.get("format") == 1:
            self.config = as_in_format_1(self._given, stored["config"])

    def _check_reference(self, name: str) -> None:
        check_weights(name)
        check_writes(name)
        if load_tokenizer(name).get_vocab() != self.encoder.tokenizer.get_vocab():
            raise UserError(f"the reference {name} has another tokenizer than the policy, so there is no KL.")

    def _start_afresh(self) -> None:
        # `centres` are each reward's mean in the first rollout. Less these, no reward's offset matters.
        self.state: dict[str, Any] = {"iteration": 0, "kl_coefficient": self.config.kl.coefficient, "centres": {}}
        self._warned = False
        vars(self).pop("roles", None)

    def encode(self, rows: Sequence[Prompt], tally: Tally) -> Iterator[tuple[Prompt, list[int]]]:
        if self.config.max_new_tokens >= self.encoder.max_length:
            raise UserError(f"ppo.max_new_tokens leaves no room for a prompt in {self.encoder.max_length} tokens.")
        seen = set()
        for prompt in rows:
            ids, shortened = self.encoder.fit_prompt(prompt, self.config.max_new_tokens)
            if ids is None or prompt_key(prompt) in seen:
                tally.drop("repeated prompt" if ids else "no room for max_new_tokens within max_length")
            else:
                seen.add(prompt_key(prompt))
                tally.shortened += shortened
                yield prompt, ids

    @staticmethod
    def shelved(item: tuple[Prompt, list[int]]) -> Shelved:
        return [Passage.of_reply(item[1], [])], item[0]

    @staticmethod
    def unshelved(passages: list[Passage], prompt: Prompt) -> tuple[Prompt, list[int]]:
        return prompt, passages[0].ids.tolist()

    def rollout(self) -> Rollout:
        """Sample replies to the next prompts, and score them."""
        roles, config, iteration = self.roles, self.config, self.state["iteration"]
        count = config.prompts_per_iteration
        chosen = [
            self.splits.train[at] for at in shuffled(len(self.splits.train), config.seed, iteration * count, count)
        ]
        sources = roles.policy, roles.reference, self.terms, roles.critic.guide
        with roles.policy.whole():
            return self.machine.together(lambda: collect(*sources, chosen, iteration, config))

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Learn from the latest rollout, and return the iteration's metrics."""
        roles, config, state = self.roles, self.config, self.state
        if rollout.iteration != state["iteration"]:
            raise UserError("this rollout is from an earlier policy; call rollout() again after each update().")
        metrics = self._describe(rollout)
        centres = state["centres"] = state["centres"] or {name: metrics[f"reward/{name}"] for name in rollout.terms}
        scores = rollout.scores - sum(term.weight * centres[term.name] for term in self.terms)
        scores -= self._unfinished_penalty * ~rollout.finished
        rewards = token_rewards(scores, rollout.log_ratios, rollout.mask, state["kl_coefficient"])

        train_policy = rollout.iteration >= config.warmup_iterations
        update = Update(roles.policy, roles.critic, rollout, rewards, centres, config)
        metrics |= update.run(roles.optimizer, train_policy)

        if config.kl.target and train_policy:
            state["kl_coefficient"] = adapted_coefficient(state["kl_coefficient"], metrics["kl"], config.kl.target)
        state["iteration"] += 1
        return metrics

    def save(self, folder: str | os.PathLike) -> None:
        """Write the policy as `update` has left it, to a new folder or over an earlier `save`."""
        if not self.state["iteration"]:
            raise UserError("this trainer has made no update to save. A finished stage's policy is `train().model`.")
        with self.roles.policy.whole(saving=True):
            self.machine.once(lambda: self._save(Path(folder).expanduser()))

    def _save(self, folder: Path) -> None:
        if folder not in self._saved and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty; save to a new folder.")
        self._write_policy(folder)
        self._saved.add(folder)

    def run(self) -> dict[str, Any]:
        if self.state["iteration"]:
            raise UserError("this trainer has been updated by hand; use save(), or train() a new one.")
        if self.judge and not self.judge.model:
            self.judge([self.splits.train[0][0]], ["Hello."])  # so that a faulty one fails now, and not at the end
        try:
            return self._train_and_judge()
        except BaseException:
            self._start_afresh()  # another train() goes on from the checkpoint
            raise

    def _train_and_judge(self) -> dict[str, Any]:
        roles, config = self.roles, self.config
        examiner = Examiner(roles.reference, self.terms, self.judge, config)
        watch = self._watch(config.guard, examiner) if config.guard else None
        run_steps(self.stage, roles.optimizer, config.iterations, self._iterate, self.state, watch)
        guarded = watch.finish() if watch else None
        with roles.policy.whole(saving=True):
            self.stage.save_model(self._write_policy)
        remarks = cautions(self.terms, self.judge)
        if guarded and self.splits.validation and not self.splits.test:
            remarks.append(REUSED_PROMPTS)
        return self._verdict(examiner) | {"guard": guarded, "cautions": remarks}

    def _watch(self, limits: Guard, examiner: Examiner) -> Watch:
        policy = self.roles.policy
        answer = partial(examiner.answers, policy, watched_prompts(self.splits, limits), [Stream.CHECKS])
        return Watch(limits, self.config, self.stage, policy.parameters(), answer, self._unfinished_penalty)

    def shaped_by(self) -> np.ndarray:
        """The guard's prompts too, since they choose the checkpoint."""
        watched = watched_prompts(self.splits, self.config.guard) if self.config.guard else []
        return np.append(super().shaped_by(), np.array([split_key(prompt) for prompt, _ in watched], np.uint64))

    def _verdict(self, examiner: Examiner) -> dict[str, Any]:
        policy, config = self.roles.policy, self.config
        prompts = (self.splits.test or self.splits.validation)[: config.eval_size]
        with working("ppo: answering held-out prompts"), policy.whole():
            rows = examiner.before_and_after(policy, prompts)
            tokens = departures(policy, examiner.reference, prompts, [row["after"] for row in rows], config.temperature)
        for row in rows:
            del row["before"]["tokens"], row["after"]["tokens"]
        self.stage.append("held_out.jsonl", rows)
        self.stage.append("departures.jsonl", tokens)
        return figures(rows) | {"examples": rows[:EXAMPLES_SHOWN]}

    def _write_policy(self, folder: Path) -> None:
        sampling = {"temperature": self.config.temperature, "max_new_tokens": self.config.max_new_tokens}
        self.roles.policy.save(folder, chat=self.chat, sampling=sampling, rewards=[term.origin for term in self.terms])

    def _iterate(self, step: int) -> dict[str, float]:
        rollout = self.rollout()
        records = rollout.records()[:: self.config.samples_per_prompt][:SAMPLES_SAVED]
        self.stage.append("samples.jsonl", [{"step": step + 1, **record} for record in records])
        metrics = self.update(rollout)
        if metrics["empty"] > EMPTY_WARNING and not self._warned:
            self._warned = True
            say(f"ppo: {metrics['empty']:.0%} of the replies are empty; check that silence is not rewarded.", "yellow")
        return metrics

    def _describe(self, rollout: Rollout) -> dict[str, float]:
        """Means over the replies of all ranks."""
        sums = {
            "tokens": sum(len(passage.ids) for passage in rollout.passages),
            "reward": rollout.scores.sum(),
            "kl": rollout.log_ratios.sum(),
            "length": rollout.mask.sum(),
            "unfinished": (~rollout.finished).sum(),
            "empty": sum(not reply.strip() for reply in rollout.replies),
            **{f"reward/{name}": scores.sum() for name, scores in rollout.terms.items()},
        }
        totals = self.machine.total(torch.tensor([float(total) for total in sums.values()], dtype=torch.float64))
        means = totals / (self.config.prompts_per_iteration * self.config.samples_per_prompt)
        extras = {"tokens": int(totals[0]), "kl_coefficient": self.state["kl_coefficient"]}
        return dict(zip(sums, means.tolist(), strict=True)) | extras

    @property
    def _unfinished_penalty(self) -> float:
        return float(self.chat) if self.config.unfinished_penalty is None else self.config.unfinished_penalty

    def inputs(self) -> dict[str, Any]:
        rewards = digest(term.fingerprint() for term in self.terms)
        judge = self.judge and digest(self.judge.fingerprint())
        return super().inputs() | {"reference": identity(self.reference), "rewards": rewards, "judge": judge}

    @cached_property
    def terms(self) -> list[Term]:
        terms = terms_of(self._rewards, self.config)
        check_rewards(terms, self.chat, self.config.require_useful_reward)
        return terms

    @cached_property
    def judge(self) -> Term | None:
        return None if self._judge is None else term_of(self._judge, self.config)

    @cached_property
    def roles(self) -> Roles:
        """The models, loaded at their first use."""
        config = self.config
        guide = next((term for term in self.terms if term.model and term.model.reads_tokens_of(self.encoder)), None)
        torch.manual_seed(config.seed)
        policy = Policy(self.model, self.encoder, self.machine, config, train=True)
        reference = Policy(self.reference, self.encoder, self.machine, config, train=False)
        critic = CRITICS[config.critic](reference, self.model, guide, config)
        steps = config.epochs * config.minibatches
        critic_rate = critic.rate if config.critic_learning_rate is None else config.critic_learning_rate
        parts = {
            "policy": Part(
                policy.parameters(), config.peak_rate, steps * (config.iterations - config.warmup_iterations)
            ),
            "critic": Part(critic.parameters(), critic_rate, steps * config.iterations),
        }
        return Roles(policy, reference, critic, Optimizer(self.machine, config, parts))
