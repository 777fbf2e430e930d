"""Several models, named apart and sampled alike."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf.config import SharedConfig
from rlhf.console import progress
from rlhf.data.records import Message, PromptRow
from rlhf.data.tally import Tally
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.models.folders import identity, read_notes, resolve
from rlhf.models.preflight import check_weights, check_writes
from rlhf.models.tokenizers import load_encoder
from rlhf.rollout.config import ReplyConfig
from rlhf.rollout.sampler import Drawn, Stream, sample
from rlhf.runs.folder import StageFolder

CPU_REPLIES, GPU_REPLIES = 64, 512  # in one batch
REPLY_TOKENS = 256


class PolicySet:
    """Making one checks the models. Their weights load one at a time, when asked for."""

    def __init__(
        self,
        models: Sequence[str | os.PathLike] | Mapping[str, str | os.PathLike],
        config: ReplyConfig,
        chat: bool | None = None,
        running: SharedConfig | None = None,
    ) -> None:
        named = models if isinstance(models, Mapping) else dict(zip(short_names(models), models, strict=True))
        self.folders, self.names, self.seed = [resolve(model) for model in named.values()], list(named), config.seed
        for folder in self.folders:
            check_weights(folder)
            check_writes(folder)
        self.notes = [read_notes(folder) for folder in self.folders]
        self.running = running or SharedConfig()
        written: dict[str, Any] = {"options": config.chat_template_kwargs, "date": self.running.template_date}
        self.encoders = [load_encoder(each, config.max_length, config.system, **written) for each in self.folders]
        kinds = {notes["chat"] for notes in self.notes if notes}
        if chat is None and len(kinds) > 1:
            raise UserError("some of these models were trained on chat and some on raw text; choose with --chat.")
        self.chat = kinds != {False} if chat is None else chat
        trained: dict = next((each["sampling"] for each in reversed(self.notes) if "sampling" in each), {})
        self.temperature: float = config.temperature or trained.get("temperature", 1.0)
        room = min(encoder.max_length for encoder in self.encoders) // 2
        self.max_new_tokens: int = config.max_new_tokens or trained.get("max_new_tokens", min(REPLY_TOKENS, room))
        self.dist = DistributedContext(self.running.precision)

    def load(self, number: int, chat: bool) -> Policy:
        return Policy(
            self.folders[number], self.encoders[number], self.dist, replace(self.running, chat=chat), train=False
        )

    def check(self, conversation: list[Message]) -> None:
        for encoder in self.encoders:
            encoder.template.check(conversation)

    def fitting(self, prompts: Sequence[PromptRow], tally: Tally) -> tuple[list[PromptRow], list[Sequence[list[int]]]]:
        """The prompts that fit every model, and each model's ids for them."""
        kept, ids = [], []
        for prompt in prompts:
            rows, shortened = zip(
                *(each.fit_prompt(prompt.prompt, self.max_new_tokens) for each in self.encoders), strict=True
            )
            if None in rows:
                tally.drop("no room for --max-new-tokens within --max-length")
            else:
                kept.append(prompt)
                ids.append(rows)
                tally.shortened += any(shortened)
        if not kept:
            raise UserError(f"no prompt is left: {tally}.")
        return kept, list(zip(*ids, strict=True))

    def draw(self, number: int, policy: Policy, ids: Sequence[list[int]], samples: int, rng: int) -> list[Drawn]:
        """`samples` replies to each prompt in turn. Models with the same `rng` draw from the same numbers."""
        size = max(1, (CPU_REPLIES if self.dist.device.type == "cpu" else GPU_REPLIES) // samples)
        # Prompts of like length go together, so that the cache holds little padding.
        order = sorted(range(len(ids)), key=lambda at: len(ids[at]))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        drawn: dict[int, Drawn] = {}
        with progress(self.names[number], len(batches)) as advance:
            for batch in batches:
                keys, rows = [(self.seed, Stream.SAMPLES, rng, at) for at in batch], [ids[at] for at in batch]
                replies = sample(policy, rows, keys, samples, self.max_new_tokens, self.temperature)
                drawn.update(zip((at * samples + n for at in batch for n in range(samples)), replies, strict=True))
                advance("")
        return [drawn[at] for at in range(len(drawn))]

    def first_twin(self, number: int) -> int:
        """The first place in the lineup that holds this same model."""
        return self._identities.index(self._identities[number])

    @cached_property
    def _identities(self) -> list[str]:
        return [identity(folder) for folder in self.folders]


def short_names(models: Sequence[str | os.PathLike]) -> list[str]:
    """A Hub model's name, or a folder's last two parts: `support/ppo`.

    A stage that took its place is `support/ppo.2`, and each keeps its name when it is set aside.
    """
    short = []
    for model in models:
        path = Path(resolve(model))
        stage = StageFolder(path.parent if path.name == "model" else path)
        name = f"{stage.run.name}/{stage.folder.name}" + (f".{stage.round}" if stage.kind and stage.round > 1 else "")
        short.append(name if path.is_absolute() else os.fspath(model))
    counts = Counter(name for name, _ in set(zip(short, map(resolve, models), strict=True)))
    names = [os.fspath(model) if counts[name] > 1 else name for model, name in zip(models, short, strict=True)]
    return [f"{name} ({n + 1})" if (n := names[:at].count(name)) else name for at, name in enumerate(names)]
