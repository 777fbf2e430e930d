"""Several policies, with distinct names and the same sampling settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import Any

from rlhf.config import SharedConfig
from rlhf.console import progress
from rlhf.data.encoding import EncodedPrompt
from rlhf.data.records import Message, PromptRow
from rlhf.data.tally import Tally
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.models.folders import identity, read_metadata, resolve
from rlhf.models.names import short_names
from rlhf.models.preflight import check_is_language_model, check_weights
from rlhf.models.tokenizers import load_encoder
from rlhf.rollout.config import ReplyConfig
from rlhf.rollout.episode import Episode
from rlhf.rollout.sampler import Sampler, SamplingParams, Stream, sample_episodes
from rlhf.rollout.samplers import best_sampler

CPU_REPLIES, GPU_REPLIES = 64, 512  # in one batch
REPLY_TOKENS = 256


class PolicySet:
    """Making one checks the models. Their weights load one at a time, in `load`."""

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
            check_is_language_model(folder)
        self.metadata = [read_metadata(folder) for folder in self.folders]
        self.running = running or SharedConfig()
        template: dict[str, Any] = {"options": config.chat_template_kwargs, "date": self.running.template_date}
        self.encoders = [load_encoder(each, config.max_length, config.system, **template) for each in self.folders]
        kinds = {metadata["chat"] for metadata in self.metadata if metadata}
        if chat is None and len(kinds) > 1:
            raise UserError("some of these models were trained on chat and some on raw text; choose with --chat.")
        self.chat = kinds != {False} if chat is None else chat
        trained: dict = next((each["sampling"] for each in reversed(self.metadata) if "sampling" in each), {})
        self.temperature: float = config.temperature or trained.get("temperature", 1.0)
        room = min(encoder.max_length for encoder in self.encoders) // 2
        self.max_new_tokens: int = config.max_new_tokens or trained.get("max_new_tokens", min(REPLY_TOKENS, room))
        self.dist = DistributedContext(self.running.precision)

    def load(self, number: int, chat: bool) -> Sampler:
        config = replace(self.running, chat=chat)
        return best_sampler(Policy(self.folders[number], self.encoders[number], self.dist, config, train=False))

    def check(self, conversation: list[Message]) -> None:
        for encoder in self.encoders:
            encoder.template.check(conversation)

    def encode(self, rows: Sequence[PromptRow], tally: Tally) -> list[Sequence[EncodedPrompt]]:
        """The prompts that fit every model, in each model's tokens."""
        kept = []
        for row in rows:
            fitted = [encoder.fit_prompt(row.prompt, self.max_new_tokens) for encoder in self.encoders]
            encoded = [EncodedPrompt(row.prompt, ids, row.columns) for ids, _ in fitted if ids is not None]
            if len(encoded) < len(fitted):
                tally.drop("no room for --max-new-tokens within --max-length")
            else:
                kept.append(encoded)
                tally.shortened += any(shortened for _, shortened in fitted)
        if not kept:
            raise UserError(f"no prompt is left: {tally}.")
        return list(zip(*kept, strict=True))

    def sample(
        self, name: str, sampler: Sampler, prompts: Sequence[EncodedPrompt], samples: int, stream: int
    ) -> list[Episode]:
        """`samples` episodes for each prompt in turn. Models with the same `stream` get the same random numbers."""
        size = max(1, (CPU_REPLIES if self.dist.device.type == "cpu" else GPU_REPLIES) // samples)
        # Prompts of like length go together, so that the cache holds little padding.
        batches = list(batched(sorted(enumerate(prompts), key=lambda pair: len(pair[1].ids)), size))
        params, episodes = SamplingParams(self.max_new_tokens, self.temperature, samples), []
        with progress(name, len(batches)) as advance:
            for batch in batches:
                episodes += sample_episodes(sampler, dict(batch), (self.seed, Stream.SAMPLES, stream), params)
                advance("")
        return sorted(episodes, key=lambda episode: episode.group)

    def first_occurrence(self, number: int) -> int:
        """The first index that holds this same model."""
        return self._identities.index(self._identities[number])

    @cached_property
    def _identities(self) -> list[str]:
        return [identity(folder) for folder in self.folders]
