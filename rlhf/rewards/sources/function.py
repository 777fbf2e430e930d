"""A function(prompts, replies), or one written for TRL, whose further parameters are columns of the prompts' rows."""

import copy
import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

from rlhf.config import SharedConfig
from rlhf.data.records import Prompt, Reply
from rlhf.data.reward_columns import RewardColumns
from rlhf.data.row import Row, plain
from rlhf.errors import UserError
from rlhf.rewards.code import code_digest
from rlhf.rewards.config import Reward
from rlhf.rewards.function import RewardFunction, called, load_function, name_of, source_of
from rlhf.rewards.scorer import REASONING, REPLY_FIELDS, SAMPLED, RowColumns, Term

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
PROGRESS = ContextVar("PROGRESS", default=(0, 0))  # the iterations that are done, and all that are planned


@dataclass(frozen=True, kw_only=True)
class FunctionTerm(Term):
    function: RewardFunction
    code: str  # a digest, from before its first call

    @classmethod
    def of(cls, function: Any) -> Self:
        term = cls(name=name_of(function), function=function, code=code_digest(function))
        positional, named = term._arguments([], [], [])
        try:
            inspect.signature(function).bind(*positional, **named | dict.fromkeys(term.wanted.needed))
        except TypeError as error:
            name = term.name
            raise UserError(f"the reward {name} must be callable as {name}(prompts, replies): {error}.") from error
        return term

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @property
    def _takes_any(self) -> bool:
        kinds = {each.kind for each in self._parameters}  # with *args too, it is a wrapper
        return inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds

    @property
    def _is_trls(self) -> bool:
        """TRL calls by name and passes more than any function lists, so (prompts, completions) alone is ours."""
        names = [each.name for each in self._parameters if each.kind != each.VAR_KEYWORD]
        if not {"completions", "completion_ids"} & set(names):
            return self._takes_any and "replies" not in names and (len(names) < 2 or names[1] in TRL_ARGUMENTS)
        return self._takes_any or names[1:2] != ["completions"] or "completion_ids" in names

    @property
    def wanted(self) -> RewardColumns:
        """A parameter with a default other than None is a setting."""
        taken = (*REPLY_FIELDS, *TRL_ARGUMENTS) if self._is_trls else REPLY_FIELDS
        further = (each for each in self._parameters[0 if self._is_trls else 2 :] if each.name not in taken)
        named = [each for each in further if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        given = getattr(self.function, "keywords", {})  # by functools.partial
        return RewardColumns(
            needed=tuple(each.name for each in named if each.default is each.empty),
            optional=tuple(each.name for each in named if each.default is None and each.name not in given),
            others=self._takes_any,
        )

    def scores(self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns) -> Any:
        """The function gets copies, so that it cannot change the data. As in TRL, a score of None adds nothing."""
        wanted, rows = self.wanted, [Row(copy.deepcopy(dict(each)), self.name) for each in columns]
        wanted.check(rows[0])
        positional, named = self._arguments([copy.deepcopy(prompt) for prompt in prompts], list(replies), rows)
        names = [name for name in wanted.needed + wanted.optional if any(row.has(name) for row in rows)]
        if wanted.others:
            taken = [*(each.name for each in self._parameters[:-1]), *getattr(self.function, "keywords", {}), *named]
            plain_names = {*map(plain, [*taken, *REPLY_FIELDS, SAMPLED])}
            names += dict.fromkeys(name for row in rows for name in row.fields if plain(name) not in plain_names)
        given = {name: [row.get(name) for row in rows] for name in names}
        scores = called(self.function, f"the reward {self.name}", *positional, **named, **given)
        return [0.0 if score is None else score for score in scores] if isinstance(scores, list | tuple) else scores

    def _arguments(self, prompts: list[Prompt], replies: list[str], rows: list[Row]) -> tuple[list, dict[str, Any]]:
        """Those that are not columns."""
        own = {each.name for each in self._parameters}
        named: dict[str, Any] = {
            name: [row.get(name, "" if name == REASONING else []) for row in rows]
            for name in REPLY_FIELDS
            if name in own
        }
        if not self._is_trls:
            return [prompts, replies], named
        sampled = [row.get(SAMPLED, Reply(reply)) for row, reply in zip(rows, replies, strict=True)]
        step, steps = PROGRESS.get()
        values = (
            prompts,
            list(map(_completion, prompts, sampled)),
            [list(reply.ids) for reply in sampled],
            SimpleNamespace(global_step=step, max_steps=steps),
            *[lambda *_, **__: None] * 2,
        )
        offered = zip(TRL_ARGUMENTS, values, strict=True)
        return [], named | {name: value for name, value in offered if name in own or self._takes_any}

    def fingerprint(self) -> list[Any]:
        return [source_of(self.function)]

    def version(self) -> list[Any]:
        return [self.code]


def _completion(prompt: Prompt, reply: Reply) -> Any:
    """As TRL gives it: a chat reply is one message, whose content has any <think> tags."""
    if isinstance(prompt, str):
        return reply.text
    return [reply.message if reply.tool_calls or reply.decoded is None else Reply(reply.decoded).message]


def opened(reward: Reward, config: SharedConfig) -> FunctionTerm:
    return FunctionTerm.of(load_function(str(reward.function)))
