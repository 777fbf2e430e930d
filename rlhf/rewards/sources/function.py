"""A function(prompts, replies), or one written for TRL, whose further parameters are columns of the prompts' rows."""

import copy
import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from rlhf.config import SharedConfig
from rlhf.data.records import Reply
from rlhf.data.reward_columns import RewardColumns
from rlhf.data.row import Row, plain
from rlhf.errors import UserError
from rlhf.rewards.code import code_digest
from rlhf.rewards.config import Reward
from rlhf.rewards.function import call_user_function, load_function, name_of, source_of
from rlhf.rewards.scorer import Response, Scorer

REPLY_ARGUMENTS = ("reply_reasoning", "reply_tool_calls")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
PROGRESS = ContextVar("PROGRESS", default=(0, 0))  # iterations done and planned, for TRL's `trainer_state`


class FunctionScorer(Scorer):
    def __init__(self, function: Any) -> None:
        self.name, self.function = name_of(function), function
        self.code = code_digest(function)  # before its first call can change any of its state
        signature = inspect.signature(function)
        self.parameters, self.bound = signature.parameters, getattr(function, "keywords", {})  # by functools.partial
        kinds = {parameter.kind for parameter in self.parameters.values()}
        # With *args too, it is a wrapper, and says nothing of what it takes.
        self.takes_kwargs = inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
        self.is_trl_style = self._is_trl_style()
        self.columns = self._columns()
        positional, named = self._arguments([])
        try:
            signature.bind(*positional, **named | dict.fromkeys(self.columns.needed))
        except TypeError as error:
            name = self.name
            raise UserError(f"the reward {name} must be callable as {name}(prompts, replies): {error}.") from error

    def _is_trl_style(self) -> bool:
        """TRL calls by name and passes more than any function lists, so (prompts, completions) alone is our style."""
        names = [name for name, parameter in self.parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        if not {"completions", "completion_ids"} & set(names):
            return self.takes_kwargs and "replies" not in names and (len(names) < 2 or names[1] in TRL_ARGUMENTS)
        return self.takes_kwargs or names[1:2] != ["completions"] or "completion_ids" in names

    def _columns(self) -> RewardColumns:
        """A parameter with a default other than None is the function's own setting, and not a column."""
        supplied = (*REPLY_ARGUMENTS, *TRL_ARGUMENTS) if self.is_trl_style else REPLY_ARGUMENTS
        further = [p for p in list(self.parameters.values())[0 if self.is_trl_style else 2 :] if p.name not in supplied]
        named = [p for p in further if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return RewardColumns(
            needed=tuple(p.name for p in named if p.default is p.empty),
            optional=tuple(p.name for p in named if p.default is None and p.name not in self.bound),
            others=self.takes_kwargs,
        )

    def score(self, responses: Sequence[Response]) -> Any:
        """The function gets copies, so that it cannot change the data. As in TRL, a score of None adds nothing."""
        rows = [Row(copy.deepcopy(dict(response.columns)), self.name) for response in responses]
        self.columns.check(rows[0])
        positional, named = self._arguments(responses)
        names = [name for name in self.columns.needed + self.columns.optional if any(row.has(name) for row in rows)]
        if self.takes_kwargs:
            taken = set(map(plain, [*list(self.parameters)[:-1], *self.bound, *named, *REPLY_ARGUMENTS]))
            names += dict.fromkeys(name for row in rows for name in row.fields if plain(name) not in taken)
        columns = {name: [row.get(name) for row in rows] for name in names}
        scores = call_user_function(self.function, f"the reward {self.name}", *positional, **named, **columns)
        return [0.0 if score is None else score for score in scores] if isinstance(scores, list | tuple) else scores

    def _arguments(self, responses: Sequence[Response]) -> tuple[list, dict[str, Any]]:
        """The positional and named arguments that are not columns."""
        prompts, replies = [copy.deepcopy(each.prompt) for each in responses], [each.reply for each in responses]
        parts = [reply.reasoning for reply in replies], [copy.deepcopy(list(reply.tool_calls)) for reply in replies]
        named = {name: part for name, part in zip(REPLY_ARGUMENTS, parts, strict=True) if name in self.parameters}
        if not self.is_trl_style:
            return [prompts, [reply.text for reply in replies]], named
        step, steps = PROGRESS.get()
        trl = {
            "prompts": prompts,
            "completions": copy.deepcopy(list(map(_trl_completion, responses))),
            "completion_ids": [list(reply.ids) for reply in replies],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            **dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None),
        }
        return [], named | {name: value for name, value in trl.items() if name in self.parameters or self.takes_kwargs}

    def fingerprint(self) -> list[Any]:
        return [source_of(self.function)]

    def version(self) -> list[Any]:
        return [self.code]


def _trl_completion(response: Response) -> Any:
    """In TRL, a chat reply is a list of one message, whose content has any <think> tags."""
    reply = response.reply
    if isinstance(response.prompt, str):
        return reply.text
    return [reply.message if reply.tool_calls or reply.decoded is None else Reply(reply.decoded).message]


def from_spec(reward: Reward, config: SharedConfig) -> FunctionScorer:
    reward.check_uses_only("a function", "weight")
    return FunctionScorer(load_function(str(reward.function)))
