"""One side's learning curve, in a process of its own: held-out reward and KL by episode, and an episode's seconds."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

import rlhf
from benchmarks.speed import peer
from benchmarks.speed.work import Work
from rlhf.engine.policy import Policy
from rlhf.evaluation.evaluator import Evaluator, add_reference_metrics
from rlhf.rollout.sampler import SamplingParams, Stream, add_policy_log_probs, sample_episodes
from rlhf.rollout.samplers import best_sampler

PEER_BATCH, PLANNED = 32, 3200  # episodes in an iteration, and over which the learning rate falls: as in our defaults
TEMPERATURE = 1.0  # of both sides and of the evaluation, as trl_curves.jsonl was recorded


@dataclass(frozen=True)
class Task:
    """A run ends at the first look that finds `goal` reached, or after `most` episodes."""

    model: str
    prompts: str
    reward: dict  # as in a recipe
    goal: float
    max_new_tokens: int
    chat: bool = False
    seed: int = 0
    every: int = 64  # episodes between looks; 0 takes none, which is for timing
    most: int = 1280
    held_out: int = 192
    settings: dict = field(default_factory=dict)  # of the side's own config
    kind: str = "ppo"  # which picks the peer's version


def _trainer(task, folder, **settings):
    sampling = {"max_new_tokens": task.max_new_tokens, "temperature": TEMPERATURE}
    config = rlhf.PPOConfig(chat=task.chat, guard=None, **sampling, **settings)
    return rlhf.PPOTrainer(task.model, task.prompts, config, rewards=[task.reward], output=folder)


class Curve:
    """Both sides' policies are saved, and then evaluated by this one code with the same prompts and random numbers."""

    def __init__(self, task, folder):
        self.task, self.folder, self.points, self.seconds = task, folder, [], []
        self.trainer = _trainer(task, folder / "evaluation")
        self.episodes, self.since = 0, None
        if task.every:
            self.reference, self.evaluator = self._load(task.model), Evaluator(reward=self.trainer.rewards)
            self._look(self.reference)

    def _load(self, name):
        return Policy(str(name), self.trainer.encoder, self.trainer.dist, self.trainer.config, train=False)

    def _look(self, policy):
        prompts = [*self.trainer.splits.test, *self.trainer.splits.validation][: self.task.held_out]
        config, sampler = self.trainer.config, best_sampler(policy)
        params = SamplingParams(config.max_new_tokens, config.temperature)
        episodes = sample_episodes(sampler, dict(enumerate(prompts)), (config.seed, Stream.VERDICT), params)
        if policy is not self.reference:
            episodes = add_policy_log_probs(episodes, sampler, config.temperature)
            episodes = add_reference_metrics(episodes, self.reference, kl_temperature=config.temperature, loss=False)
        (episodes,) = self.evaluator.score([episodes])
        means = (np.mean([episode.metrics.get(key, 0) for episode in episodes]) for key in ("reward", "kl"))
        self.points.append([self.episodes, *means])

    def start(self):
        self.since = time.perf_counter()

    def should_continue(self, episodes, save):
        """After an iteration of that many episodes."""
        self.seconds.append((time.perf_counter() - self.since) / episodes)
        self.episodes += episodes
        if self.task.every and self.episodes % self.task.every < episodes:
            save(self.folder / "policy")
            with torch.random.fork_rng():
                self._look(self._load(self.folder / "policy"))
        self.start()
        return self.episodes < self.task.most and not (self.points and self.points[-1][1] >= self.task.goal)

    def result(self):
        return self.seconds, self.points


def ours(task, folder):
    curve, trainer = Curve(task, folder), _trainer(task, folder / "run", seed=task.seed, **task.settings)
    episodes = trainer.config.prompts_per_iteration * trainer.config.samples_per_prompt
    assert trainer.models and all(each.model.classifier for each in trainer.rewards)  # loaded before the clock starts
    curve.start()
    while trainer.update(trainer.rollout()) and curve.should_continue(episodes, trainer.save):
        pass
    return curve.result()


class Decoding(torch.nn.Module):
    """TRL hands a reward model the policy's ids. This decodes them for a two-label classifier's log-odds."""

    base_model_prefix = "backbone"

    def __init__(self, task, policy_tokenizer, dtype):
        super().__init__()
        self.decode, self.score = policy_tokenizer.batch_decode, torch.nn.Identity()
        self.tokenizer = AutoTokenizer.from_pretrained(task.reward["model"])
        self.classifier = AutoModelForSequenceClassification.from_pretrained(task.reward["model"], dtype=dtype)
        self.column = self.classifier.config.label2id[task.reward["label"]]

    def backbone(self, input_ids, attention_mask, **_):
        rows = [ids[mask] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        inputs = self.tokenizer(self.decode(rows, skip_special_tokens=True), padding=True, return_tensors="pt")
        logits = self.classifier(**inputs.to(input_ids.device)).logits.float()
        scores = logits[:, self.column] - logits[:, 1 - self.column]
        return SimpleNamespace(hidden_states=[scores[:, None, None].expand(-1, input_ids.shape[1], 1)])


def trl(task, folder: Path):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    curve, work = Curve(task, folder), Work("ppo", "", PEER_BATCH, [], model=task.model)
    tokenizer, policy = peer.padding_tokenizer(task.model), peer.load(work)
    rows = Dataset.from_list([{"input_ids": ids} for _, ids, _ in curve.trainer.splits.train])
    settings = {"per_device_train_batch_size": 8} | task.settings
    config = PPOConfig(
        total_episodes=PLANNED,
        gradient_accumulation_steps=PEER_BATCH // settings["per_device_train_batch_size"],
        response_length=task.max_new_tokens,
        temperature=TEMPERATURE,
        stop_token="eos",
        num_sample_generations=0,
        seed=task.seed,
        **peer.arguments(work, folder) | settings,
    )

    class Looks(TrainerCallback):
        def on_train_begin(self, *_, **__):
            curve.start()

        def on_step_end(self, *_, **__):
            if not curve.should_continue(PEER_BATCH, trainer.policy_model.save_pretrained):
                raise StopIteration  # this trainer does not heed `should_training_stop`

    torch.manual_seed(task.seed)
    trainer = PPOTrainer(
        config,
        tokenizer,
        policy,
        ref_model=None,
        reward_model=Decoding(task, tokenizer, policy.dtype),
        value_model=get_peft_model(peer.load(work, head=True), peer.adapter(work, "SEQ_CLS")),
        train_dataset=rows,
        eval_dataset=rows,
        peft_config=peer.adapter(work, "CAUSAL_LM"),
        callbacks=[Looks()],
    )
    try:
        trainer.train()
    except StopIteration:
        return curve.result()
