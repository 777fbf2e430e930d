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
from rlhf.evaluation.evaluator import Evaluator
from rlhf.rollout.sampler import Stream

PEER_BATCH, PLANNED = 32, 3200  # episodes in an iteration, and over which the learning rate falls: as in our defaults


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
    config = rlhf.PPOConfig(chat=task.chat, max_new_tokens=task.max_new_tokens, guard=None, **settings)
    return rlhf.PPOTrainer(task.model, task.prompts, config, rewards=[task.reward], output=folder)


class Curve:
    """Both sides' policies are saved, and then examined by this one code on the same prompts with the same luck."""

    def __init__(self, task, folder):
        self.task, self.folder, self.points, self.seconds = task, folder, [], []
        self.trainer = _trainer(task, folder / "examiner")
        self.episodes, self.since = 0, None
        if task.every:
            config = self.trainer.config
            sampling = config.seed, config.max_new_tokens, config.temperature
            self.examiner = Evaluator(self._load(task.model), self.trainer.terms, None, *sampling)
            self._look(self.examiner.reference)

    def _load(self, name):
        return Policy(str(name), self.trainer.encoder, self.trainer.dist, self.trainer.config, train=False)

    def _look(self, policy):
        prompts = [*self.trainer.splits.test, *self.trainer.splits.validation][: self.task.held_out]
        rows = self.examiner.replies(policy, prompts, [Stream.VERDICT])
        self.points.append([self.episodes, *(np.mean([row.get(key, 0) for row in rows]) for key in ("reward", "kl"))])

    def start(self):
        self.since = time.perf_counter()

    def goes_on(self, episodes, save):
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
    assert trainer.models and all(term.model.classifier for term in trainer.terms)  # loaded before the clock starts
    curve.start()
    while trainer.update(trainer.rollout()) and curve.goes_on(episodes, trainer.save):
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
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
        seed=task.seed,
        **peer.arguments(work, folder) | settings,
    )

    class Looks(TrainerCallback):
        def on_train_begin(self, *_, **__):
            curve.start()

        def on_step_end(self, *_, **__):
            if not curve.goes_on(PEER_BATCH, trainer.policy_model.save_pretrained):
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
