"""Every stage's settings, declared once: the recipe, the command line and the Python API all fill these."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, Self

from rlhf.errors import UserError
from rlhf.validation import Validated, bounded

Precision = Literal["auto", "bf16", "fp16", "fp32"]
MIN_NEW_TOKENS = 128  # the lowest default for max_new_tokens


def check_template_kwargs(kwargs: dict[str, Any] | None) -> None:
    """They are written into the chat template, so each must be a name with a JSON value."""
    for name, value in (kwargs or {}).items():
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", str(name)) or name in ("messages", "add_generation_prompt"):
            raise UserError(f"chat_template_kwargs cannot set {name!r}; its keys are names such as enable_thinking.")
        if json.loads(json.dumps(value, default=str)) != value:
            raise UserError(f"chat_template_kwargs.{name} must be text, a number, true, false, a list or a mapping.")


@dataclass(frozen=True)
class LoRA(Validated):
    """A new adapter's shape. A stage that starts from an adapter trains a copy of that adapter instead."""

    rank: int = bounded(16, ge=1)
    """Rank of the update."""
    alpha: float | None = bounded(None, gt=0)
    """The update is scaled by alpha / rank. Default: twice the rank."""
    targets: str | list[str] = "all-linear"
    """Module names or a regular expression. all-linear means the text decoder's linear layers, except routers."""
    experts: bool = False
    """Also adapt the routed experts of a mixture of experts, which takes much more memory and time."""

    @classmethod
    def from_peft(cls, config: Any) -> "LoRA":
        from rlhf.console import say_once

        if config.peft_type != "LORA":
            raise UserError(f"lora must be a LoRA or peft's LoraConfig, not a {type(config).__name__}.")
        taken, defaults = ("r", "lora_alpha", "target_modules", "task_type"), type(config)().to_dict()
        if ignored := [key for key, value in config.to_dict().items() if key not in taken and value != defaults[key]]:
            say_once(f"Of the LoraConfig, these are ignored: {', '.join(ignored)}.")
        targets = config.target_modules or cls.targets
        return cls(config.r, config.lora_alpha, targets if isinstance(targets, str) else sorted(targets))


@dataclass(frozen=True)
class Split(Validated):
    """The fractions of prompts that no stage trains on."""

    validation: float = bounded(0.1, ge=0, le=1)
    """Fraction that calibrates the reward model and picks PPO's checkpoint."""
    test: float = bounded(0.1, ge=0, le=1)
    """Fraction that the final evaluation uses."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation + self.test >= 1:
            raise UserError("split.validation and split.test leave nothing to train on; lower them.")


@dataclass(frozen=True, kw_only=True)
class SharedConfig(Validated):
    """Settings that a recipe gives once, for every stage."""

    seed: int = bounded(0, ge=0, le=2**32 - 1)
    """Seeds new weights, the order of the data and sampling. The split does not depend on it."""
    system: str | None = None
    """System prompt, or a file that holds it, for conversations that have none. It is saved in the chat template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Such as {enable_thinking: false}. They are the same in every stage, and saved in the model's chat template."""
    template_date: str | None = None
    """YYYY-MM-DD, for a chat template that prints today's date. Default: the day that the run began."""
    chat: bool = True
    """Whether a plain question is a chat prompt. If false, it is raw text to continue."""
    split: Split = Split()
    max_length: int = bounded(1024, ge=2)
    """Maximum tokens in a prompt and its reply together. The model's own limit applies if it is lower."""
    lora: LoRA | None = LoRA()
    """The adapter to train; null trains all weights."""
    quantize: Literal["4bit"] | None = None
    """Hold the frozen base in 4 bits (QLoRA). It needs bitsandbytes, and is the same in every stage."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it; otherwise fp16 on a GPU and fp32 on a CPU. Trained weights are fp32."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, which saves memory and costs time."""
    micro_batch_tokens: int | None = bounded(None, ge=1)
    """Maximum tokens in a micro-batch. It changes memory and speed, not the update. Default: as many as fit."""
    cuda_graphs: bool = False
    """Replay the sampler's decode step as a CUDA graph. Its gain has not been measured."""
    trackers: list[str] = field(default_factory=list)
    """accelerate's trackers that also get the metrics, such as [tensorboard] or [wandb]."""

    def __post_init__(self) -> None:
        if hasattr(self.lora, "peft_type"):
            object.__setattr__(self, "lora", LoRA.from_peft(self.lora))
        super().__post_init__()
        check_template_kwargs(self.chat_template_kwargs)
        try:
            date.fromisoformat(self.template_date or "2000-01-01")
        except ValueError:
            raise UserError(f"template_date must be written as YYYY-MM-DD, not {self.template_date!r}.") from None
        if self.quantize and not self.lora:
            raise UserError("4-bit weights cannot train, so `quantize` needs `lora`.")


@dataclass(frozen=True, kw_only=True)
class StageConfig(SharedConfig):
    learning_rate: float | None = bounded(None, ge=0)
    """Peak learning rate of AdamW. Default: min(1e-3, 0.6 / hidden size) with LoRA, and 1e-5 without."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate decays after the warm-up."""
    warmup: float = bounded(0.05, ge=0, le=1)
    """Fraction of the steps over which the learning rate rises."""
    weight_decay: float = bounded(0.0, ge=0)
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: float = bounded(1.0, gt=0)
    """Gradients are clipped to this norm."""
    save_every: int = bounded(100, ge=1)
    """Steps between checkpoints."""

    def with_defaults(self, hidden_size: int) -> Self:
        """The learning rate falls with width, because an Adam step moves a wider layer's output further."""
        rate = min(1e-3, 0.6 / hidden_size) if self.lora else 1e-5
        return replace(self, learning_rate=rate if self.learning_rate is None else self.learning_rate)

    @property
    def peak_learning_rate(self) -> float:
        assert self.learning_rate is not None, "with_defaults fills it in"
        return self.learning_rate


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(StageConfig):
    epochs: float = bounded(1, gt=0)
    """Passes over the training data; may be a fraction."""
    batch_size: int = bounded(16, ge=1)
    """Demonstrations or comparisons in an optimiser step, over all ranks."""
    eval_size: int = bounded(2000, ge=1)
    """Maximum rows to evaluate from each held-out split."""
    eval_every: int | None = bounded(None, ge=0)
    """Steps between validations, whose best checkpoint is kept; 0 is never. Default: a fifth of all, at least 20."""

    def steps_for(self, rows: int) -> int:
        return math.ceil(math.ceil(self.epochs * rows) / self.batch_size)

    def steps_between_validations(self, steps: int) -> int:
        return max(math.ceil(steps / 5), 20) if self.eval_every is None else self.eval_every or steps


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Supervised fine-tuning on demonstrations."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """A Bradley-Terry reward model on comparisons."""

    synthetic_negatives: float = bounded(0.25, ge=0)
    """Weight, beside a vote's, of each empty, cut-off, repeated or off-topic reply that the winner must also beat."""


@dataclass(frozen=True)
class Guard(Validated):
    """When the policy is evaluated on validation prompts, and how far it may change from its first evaluation."""

    every: int = bounded(10, ge=1)
    """Maximum PPO iterations between evaluations. A policy that moves fast is evaluated sooner."""
    replies: int = bounded(64, ge=8)
    """Replies sampled in each evaluation."""
    patience: int = bounded(5, ge=0)
    """Iterations, or DPO steps, that a policy may stay unhealthy before the run stops."""
    max_kl: float | None = bounded(None, gt=0)
    """In nats per reply. Default: the largest of the start's KL + 15, that KL + 0.6 per token, and 2 x kl.target."""
    max_length_change: float = bounded(3.0, ge=1)
    """Factor by which the mean length may grow or shrink."""
    max_unfinished: float = bounded(0.3, ge=0, le=1)
    """Allowed rise in the fraction of replies that are cut off at max_new_tokens."""
    max_repetition: float = bounded(0.1, ge=0, le=1)
    """Allowed rise in the fraction of a reply's trigrams that are repeats."""
    max_empty: float = bounded(0.2, ge=0, le=1)
    """Allowed rise in the fraction of empty replies."""
    min_diversity: float = bounded(0.6, ge=0, le=1)
    """Fraction of the start's diversity (distinct bigrams over all replies) that must remain."""
    heed_judge: bool = True
    """Whether it is unhealthy for the judge's score to fall while the reward rises."""
    max_disagreement: float = bounded(3.0, ge=1)
    """Factor by which an ensemble's disagreement may grow, once it is over half of the gain in reward."""


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Direct preference optimisation on comparisons."""

    learning_rate: float | None = bounded(None, ge=0)
    """Peak learning rate of AdamW. Default: 1e-4 with LoRA, less for wide models; 1e-6 without."""
    beta: float | None = bounded(None, gt=0)
    """Multiplies the log-ratio; higher stays nearer to the reference. Default: 0.1, or 5 if length_normalized."""
    length_normalized: bool = False
    """Divide each reply's log-ratio by its number of tokens, so that long replies do not weigh more."""
    guard: Guard | None = Guard()
    """Samples replies at each validation, and keeps only a healthy checkpoint; null goes by the loss alone."""
    eval_replies: int = bounded(64, ge=0)
    """Held-out prompts that the policy and the reference answer at the end."""
    max_new_tokens: int | None = bounded(None, ge=1)
    """Maximum tokens in the guard's replies. Default: as in PPO."""
    eval_max_new_tokens: int | None = bounded(None, ge=1)
    """Maximum tokens in the final evaluation. Default: 4 x max_new_tokens for chat, so that every model can finish."""
    temperature: float = bounded(0.7, gt=0)
    """Sampling temperature of those replies."""

    def with_defaults(self, hidden_size: int) -> Self:
        rate = min(1e-4, 0.08 / hidden_size) if self.lora else 1e-6
        beta = self.beta or (5.0 if self.length_normalized else 0.1)  # per token, as in Tulu 3 (Lambert et al., 2024)
        return replace(self, learning_rate=rate if self.learning_rate is None else self.learning_rate, beta=beta)

    def reply_tokens(self, max_length: int) -> int:
        """`max_new_tokens`, lowered to fit: a short max_length suits training, and must not fail the evaluation."""
        return min(self.max_new_tokens or MIN_NEW_TOKENS, max_length // 2)


@dataclass(frozen=True)
class KL(Validated):
    """The KL penalty, which keeps the policy near the reference."""

    coefficient: float = bounded(0.1, ge=0)
    """Reward lost for each nat of KL, in standard deviations of the reward unless normalize_rewards is false."""
    target: float | None = bounded(None, gt=0)
    """KL in nats per reply. If set, the coefficient adapts to hold the KL there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target and not self.coefficient:
            raise UserError("kl.target adapts kl.coefficient by multiplying it, so the coefficient must be above 0.")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(StageConfig):
    """Proximal policy optimisation against rewards."""

    learning_rate: float | None = bounded(None, ge=0)
    """Peak learning rate. Default: 1e-3, less for wide models, and 2e-5 without LoRA; kl_per_iteration lowers it."""
    kl_per_iteration: float | None = bounded(None, ge=0)
    """Nats that the KL may grow by per iteration; 0 is no limit. Default: 0.3, or 0 if learning_rate is set."""
    warmup: float = bounded(0.0, ge=0, le=1)
    """Fraction of the steps over which the learning rate rises."""
    iterations: int = bounded(100, ge=1)
    """Rollouts to sample and learn from."""
    prompts_per_iteration: int = bounded(8, ge=1)
    """Prompts in a rollout, over all ranks."""
    samples_per_prompt: int = bounded(4, ge=1)
    """Replies sampled for each prompt."""
    max_new_tokens: int | None = bounded(None, ge=1)
    """Maximum tokens in a reply. Default: 1.5 times the 95th percentile of SFT's answers, and at least 128."""
    temperature: float = bounded(0.7, gt=0)
    """Divides the logits of the sampler, the policy and the reference."""
    normalize_rewards: bool = True
    """Divide the reward by its standard deviation among a prompt's replies in the first rollouts."""
    kl: KL = KL()
    unfinished_penalty: float | None = bounded(None, ge=0)
    """Reward lost by a reply that is cut off. Default: for chat, what keeps their fraction from rising; else 0."""
    epochs: int = bounded(1, ge=1)
    """Passes over each rollout."""
    minibatches: int = bounded(1, ge=1)
    """Optimiser steps in each epoch."""
    clip: float = bounded(0.2, gt=0)
    """The probability ratio is clipped to between 1 - clip and 1 + clip."""
    value_clip: float = bounded(0.2, gt=0)
    """The critic's values are clipped to within this of their old values, in units of reward."""
    gamma: float = bounded(1.0, ge=0, le=1)
    """Discount per token."""
    gae_lambda: float = bounded(1.0, ge=0, le=1)
    """GAE's lambda. 1 uses Monte Carlo returns; less relies more on the critic."""
    sibling_baseline: bool = True
    """Subtract a leave-one-out baseline: the mean advantage in the prompt's other replies."""
    critic: Literal["separate", "head", "none"] = "head"
    """separate trains a second model. head trains a small value head on a frozen model's hidden states."""
    estimator: Literal["gae", "rloo", "grpo"] | None = None
    """How advantages are estimated. Default: gae with a critic, and rloo without."""
    critic_learning_rate: float | None = bounded(None, ge=0)
    """Default: the policy's learning rate for separate, and 1e-3 for head."""
    critic_warmup: int = bounded(0, ge=0)
    """Iterations at the start in which only the critic learns."""
    pretrain_weight: float = bounded(0.1, ge=0)
    """Weight of the language-modelling loss on pretrain_data; 0 only measures it."""
    pretrain_batch_size: int = bounded(8, ge=1)
    """Rows of pretrain_data in an optimiser step, over all ranks. A long text is split into rows of max_length."""
    guard: Guard | None = Guard()
    """Keeps the best healthy checkpoint and stops a collapse; null keeps the last checkpoint."""
    require_useful_reward: bool = True
    """Refuse to start if a reward model trained here is no better than chance."""
    eval_size: int = bounded(128, ge=1)
    """Maximum held-out prompts in the final evaluation."""
    eval_max_new_tokens: int | None = bounded(None, ge=1)
    """Maximum tokens in the final evaluation. Default: 4 x max_new_tokens for chat, so that every model can finish."""
    save_every: int = bounded(10, ge=1)
    """Iterations between checkpoints."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatches > (replies := self.prompts_per_iteration * self.samples_per_prompt):
            raise UserError(f"minibatches must be at most the {replies} replies of a rollout, not {self.minibatches}.")

    def with_defaults(self, hidden_size: int) -> Self:
        automatic, rate = self.learning_rate is None, min(1e-3, 0.8 / hidden_size) if self.lora else 2e-5
        growth = 0.3 * automatic if self.kl_per_iteration is None else self.kl_per_iteration
        return replace(self, learning_rate=rate if automatic else self.learning_rate, kl_per_iteration=growth)

    @property
    def reply_limit(self) -> int:
        """`max_new_tokens`, which a trainer sets from the data if it is None."""
        return self.max_new_tokens or MIN_NEW_TOKENS

    @property
    def critic_only_iterations(self) -> int:
        """The critic's warm-up, shortened so that even the shortest run trains the policy."""
        return 0 if self.critic == "none" else min(self.critic_warmup, self.iterations - 1)


def out_of_patience(iteration: int, unhealthy_since: int | None, patience: int) -> bool:
    return unhealthy_since is not None and iteration - unhealthy_since >= patience


def estimator_name(critic: str, estimator: str | None) -> str:
    return estimator or ("rloo" if critic == "none" else "gae")
