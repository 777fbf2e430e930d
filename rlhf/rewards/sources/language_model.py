"""A language model on this machine as a judge. Its answer is the letter that it finds likelier, from one pass."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

from rlhf.config import SharedConfig
from rlhf.console import progress
from rlhf.data.encoding import TokenSequence
from rlhf.data.io.text_or_file import text_or_file
from rlhf.data.records import Prompt, Reply
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.models.folders import identity
from rlhf.models.tokenizers import load_encoder
from rlhf.rewards.config import DEFAULT_RUBRIC, RUBRIC_KEY
from rlhf.rewards.pairwise import Answer, PairwiseScorer, Question

HOW_TO_ANSWER, ANSWER_PREFIX = "Which reply is better, Reply A or Reply B?", "The better one is Reply"
MAX_LENGTH, BATCH_SIZE = 16384, 32


class LanguageModelJudge(PairwiseScorer):
    kind = "language model"

    def __init__(self, model: str, rubric: str, config: SharedConfig) -> None:
        self.model, self.config = model, SharedConfig(precision=config.precision)
        self.name, self.rubric = self.title, text_or_file(rubric, RUBRIC_KEY)
        self.encoder = load_encoder(model, MAX_LENGTH)

    @property
    def model_names(self) -> list[str]:
        return [self.model]

    def fingerprint(self) -> list[Any]:
        return [identity(self.model), self.rubric]

    def try_out(self, prompt: Prompt, columns: Mapping[str, Any]) -> None:
        self._choices(Question(prompt, "Hello.", "Goodbye."))
        if self.rubric != DEFAULT_RUBRIC and not self._choices(Question("", "", "")):
            raise UserError(
                f"the rubric leaves no room for replies in the {self.encoder.max_length:,} tokens that {self.name} "
                f"reads. Shorten {RUBRIC_KEY}, or use another judge."
            )

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """A question that is too long for the model fails, because truncating it could cut what decides it."""
        policy = Policy(self.model, self.encoder, DistributedContext(self.config.precision), self.config, train=False)
        batches = list(batched(questions, BATCH_SIZE))
        answers: list[Answer] = []
        with progress(self.name, len(batches)) as advance:
            for batch in batches:
                choices = list(map(self._choices, batch))
                log_probs = iter(policy.sequence_log_probs_of([sequence for pair in choices for sequence in pair]))
                for pair in choices:
                    answers.append(float(np.sign(next(log_probs) - next(log_probs)) + 1) / 2 if pair else "failed")
                advance("")
        return answers

    def _choices(self, question: Question) -> list[TokenSequence]:
        """The question followed by each letter, or nothing if it is too long."""
        turn = self.encoder.template.turn(question.messages(self.rubric, HOW_TO_ANSWER), Reply(ANSWER_PREFIX))
        ids = self.encoder.tokens(turn.opening + turn.target.partition(ANSWER_PREFIX)[0] + ANSWER_PREFIX)
        # Each letter is tokenised after a word, because a text's first token may be spelled differently.
        letters = [self.encoder.tokens(f"Reply {letter}")[len(self.encoder.tokens("Reply")) :] for letter in "AB"]
        fits = len(ids) + max(map(len, letters)) <= self.encoder.max_length
        return [TokenSequence.of_completion(ids, letter) for letter in letters] if fits else []
