"""A language model on this machine as the judge. Its answer is whichever letter it finds likelier, in one pass."""

from collections.abc import Sequence

from rlhf.config import SharedConfig
from rlhf.console import progress
from rlhf.data.encoding import TokenSequence
from rlhf.data.io.text_or_file import text_or_file
from rlhf.data.records import PromptRow, Reply
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.errors import UserError
from rlhf.evaluation.intervals import credit
from rlhf.evaluation.judges.pairwise import Answer, PairwiseJudge, Question
from rlhf.models.tokenizers import load_encoder
from rlhf.rewards.config import JudgeConfig

HOW_TO_ANSWER, OPENING = "Which reply is better, Reply A or Reply B?", "The better one is Reply"
LONGEST, BATCH = 16384, 32


class LocalJudge(PairwiseJudge):
    def __init__(self, name: str, folder: str, criteria: str, running: SharedConfig) -> None:
        self.name, self.folders, self.running = name, [folder], running
        self.criteria = text_or_file(criteria, "--judge-criteria")
        self.encoder = load_encoder(folder, LONGEST)

    def probe(self, row: PromptRow) -> None:
        self._sequences(Question(row.prompt, "Hello.", "Goodbye."))
        if self.criteria != JudgeConfig.criteria and not self._sequences(Question("", "", "")):
            raise UserError(
                f"the criteria leave no room for replies in the {self.encoder.max_length:,} tokens that {self.name} "
                "reads. Shorten --judge-criteria, or use another judge."
            )

    def answers(self, questions: Sequence[Question]) -> list[Answer]:
        """A question that is too long for the model fails: cutting it could cut what decides it."""
        policy = Policy(
            self.folders[0], self.encoder, DistributedContext(self.running.precision), self.running, train=False
        )
        starts = range(0, len(questions), BATCH)
        answers: list[Answer] = []
        with progress(self.name, len(starts)) as advance:
            for start in starts:
                choices = [self._sequences(question) for question in questions[start : start + BATCH]]
                scored = iter(policy.sequence_log_probs_of([p for c in choices for p in c]))
                answers += [float(credit(next(scored) - next(scored))) if each else "failed" for each in choices]
                advance("")
        return answers

    def _sequences(self, question: Question) -> list[TokenSequence]:
        turn = self.encoder.template.turn(question.messages(self.criteria, HOW_TO_ANSWER), Reply(OPENING))
        opening = turn.opening + turn.target.partition(OPENING)[0] + OPENING
        ids, letters = self.encoder.tokens(opening), []
        for letter in "AB":  # after the last word, since a text's first token may be spelled otherwise
            letters.append(self.encoder.tokens(f"Reply {letter}")[len(self.encoder.tokens("Reply")) :])
        fits = len(ids) + max(map(len, letters)) <= self.encoder.max_length
        return [TokenSequence.of_completion(ids, letter) for letter in letters] if fits else []
