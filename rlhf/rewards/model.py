"""A reward model or classifier that scores replies as text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.config import SharedConfig
from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.records import Prompt, Reply
from rlhf.data.scoring import scoring_sequences, stored_scoring_sequences
from rlhf.data.template_edits import with_date
from rlhf.engine.classifier import Classifier
from rlhf.engine.distributed import DistributedContext
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.models.folders import base_of, identity, is_calibrated, pinned, read_config, read_metadata, split_revision
from rlhf.models.loading import classifier_outputs
from rlhf.models.preflight import check_weights
from rlhf.models.saving import Model, resolve_or_save
from rlhf.models.tokenizers import load_tokenizer, position_limit, with_string_content
from rlhf.ratings.elo import POINTS_PER_LOGIT

MAX_LENGTH = 8192  # tokens read by a model that was not trained here, unless its own limit is lower


class RewardModel:
    """Scores replies: `RewardModel("runs/x/reward")(prompts, replies)`. The weights load at the first score.

    A model trained here is calibrated: the sigmoid of a score difference is a win probability, and 0 is a typical
    reply. For a classifier, the score is the probability of `label`, or its log-odds with `logit`.
    """

    def __init__(
        self,
        model: Model,
        *,
        label: str | None = None,
        logit: bool = False,
        reply_only: bool | None = None,
        add_special_tokens: bool = False,
        tokenizer: Any = None,
        config: SharedConfig | None = None,
    ) -> None:
        self._inputs = None if isinstance(model, str | Path) else TemporaryDirectory()
        self.name = resolve_or_save(model, tokenizer, Path(self._inputs.name if self._inputs else ""))
        self.label, self.logit, self.reply_only = label, logit, reply_only
        self.add_special_tokens = add_special_tokens
        self.config = config or SharedConfig()
        self.shortened = 0  # replies so far that were scored on truncated text
        self.metadata = read_metadata(self.name)
        check_weights(self.name)
        self.column = _column(self.name, label)
        calibration = self.metadata.get("calibration", {})
        self.temperature: float = calibration.get("temperature", 1.0)
        self.offset: float = calibration.get("offset", 0.0)
        tokenizer = load_tokenizer(tokenizer or self.name)
        limit = min(self.metadata.get("max_length", MAX_LENGTH), position_limit(self.name, tokenizer))
        if tokenizer.chat_template:
            template = tokenizer.get_chat_template()
            if self.config.template_date and not is_calibrated(self.metadata):
                template = with_date(template, self.config.template_date)
            tokenizer.chat_template = with_string_content(self.name, tokenizer, template)
            if add_special_tokens and Encoder(tokenizer, limit).start_ids:
                tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
        self.encoder = Encoder(tokenizer, limit)

    @property
    def commit(self) -> str | None:
        return split_revision(pinned(self.name))[1]

    @property
    def origin(self) -> str:
        return origin_of(self.name)

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.name, DistributedContext(self.config.precision), self.config, train=False)

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str | Reply]) -> list[float]:
        """A prompt is a list of messages or a string: a question, if the model was trained on chat, else raw text."""
        return self.score_sequences(self.sequences(prompts, replies))

    def score_sequences(self, sequences: Sequence[TokenSequence]) -> list[float]:
        """Equal sequences are scored once, so that rounding cannot make one of them win."""
        distinct = {sequence.ids.tobytes(): sequence for sequence in sequences}
        outputs = self.classifier.map_sequences(self.classifier.outputs, list(distinct.values()))
        scores = dict(zip(distinct, self.scores_from(torch.cat(outputs)).tolist() if outputs else [], strict=True))
        return [scores[sequence.ids.tobytes()] for sequence in sequences]

    def win_probability(self, prompt: Prompt, first: str, second: str) -> float:
        """The chance that people prefer `first`."""
        return torch.tensor(self([prompt, prompt], [second, first])).diff().sigmoid().item()

    def elo(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[float]:
        """Scores as Elo points above a typical reply: 400 points are odds of ten to one."""
        return [score * POINTS_PER_LOGIT for score in self(prompts, replies)]

    def sequences(self, prompts: Sequence[Prompt], replies: Sequence[str | Reply]) -> list[TokenSequence]:
        if isinstance(prompts, str) or isinstance(replies, str) or len(prompts) != len(replies):
            raise UserError("a reward model takes a list of prompts and a list of as many replies.")
        # Adjacent replies to one prompt get the same truncation of it, because their scores will be compared.
        sequences = []
        for (prompt, parsed), group in groupby(
            zip(prompts, replies, strict=True), lambda p: (p[0], isinstance(p[1], Reply) and bool(p[1].ids))
        ):
            replies = [Reply(reply) if isinstance(reply, str) else reply for _, reply in group]
            sequences += self.sequences_of(prompt, replies, parsed)[0]
        return sequences

    def sequences_of(
        self, prompt: Prompt, replies: Sequence[Reply], parsed: bool = False
    ) -> tuple[list[TokenSequence], bool]:
        """A sequence for each reply, and whether any text was truncated. Tags in `parsed` replies stay text."""
        if isinstance(prompt, str) and self.metadata.get("chat"):
            prompt = [{"role": "user", "content": prompt}]
        if (bool(self.label) and not isinstance(prompt, str)) if self.reply_only is None else self.reply_only:
            prompt = ""
        encode = scoring_sequences if parsed else stored_scoring_sequences
        sequences, shortened = encode(self.encoder, prompt, replies)
        if not is_calibrated(self.metadata) and self.classifier.is_decoder:
            sequences = list(map(self._at_last_token, sequences))
        self.shortened += shortened * len(replies)
        return sequences, shortened

    def _at_last_token(self, sequence: TokenSequence) -> TokenSequence:
        """A decoder from elsewhere was trained where transformers' head reads: at the last non-pad token."""
        unpadded = np.flatnonzero(sequence.ids != self.classifier.core.config.get_text_config().pad_token_id)
        return replace(sequence, output_positions=unpadded[-1:] if len(unpadded) else np.zeros(1, dtype=np.int32))

    def scores_from(self, outputs: Tensor) -> Tensor:
        """From the head's outputs [N, outputs] to scores [N]."""
        chosen = outputs[:, self.column]
        if self.label is None:
            return (chosen - self.offset) / self.temperature
        if outputs.shape[1] > 1 and self.classifier.core.config.problem_type != "multi_label_classification":
            chosen = chosen - outputs[:, [at for at in range(outputs.shape[1]) if at != self.column]].logsumexp(1)
        return chosen if self.logit else chosen.sigmoid()

    def scores_and_hidden_states(
        self, prompts: Sequence[Prompt], replies: Sequence[Reply], sampled: Sequence[TokenSequence]
    ) -> tuple[list[float], list[Tensor]]:
        """The scores, and the hidden states along the sampled tokens. When packed, the two share most of a pass."""
        sequences = list(chain.from_iterable(zip(self.sequences(prompts, replies), sampled, strict=True)))
        states = self.classifier.map_sequences(self.classifier.hidden, sequences)
        keys = [sequence.ids.tobytes() for sequence in sequences[0::2]]
        scores = self.scores_from(self.classifier.core.score(torch.cat(states[0::2])))
        by_text = dict(zip(keys, scores.tolist(), strict=True))
        return [by_text[key] for key in keys], states[1::2]

    def reads_tokens_of(self, encoder: Encoder) -> bool:
        """Whether this is a decoder with one score that can follow a policy's own token ids."""
        same = self.encoder.tokenizer.get_vocab() == encoder.tokenizer.get_vocab()
        room = position_limit(self.name, self.encoder.tokenizer) >= encoder.max_length
        return self.label is None and same and room and self.classifier.is_decoder


def origin_of(name: str) -> str:
    """Identifies a reward model, whatever its weight or label, and after an export too."""
    return read_metadata(name).get("origin") or digest([identity(name)])


def _column(name: str, label: str | None) -> int:
    """Which of the head's outputs is the score."""
    outputs, config = classifier_outputs(name), read_config(name)
    named = config.id2label if base_of(name) == name or config.num_labels == outputs else {}
    labels = [named.get(at, f"LABEL_{at}") for at in range(outputs)]
    if label is None and outputs == 1:
        return 0
    for spelling in (str, str.casefold):
        if label is not None and spelling(label) in (spelled := [spelling(each) for each in labels]):
            return spelled.index(spelling(label))
    problem = f"has {outputs} outputs" if label is None else f"has no label {label!r}"
    raise UserError(f"{name} {problem}; set `label` to one of {', '.join(labels[:30])}.")
