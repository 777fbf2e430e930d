"""Find the columns that hold a row's prompt and reply: those that the user named, or those with well-known names."""

from dataclasses import dataclass
from typing import Any

from rlhf.data import names
from rlhf.data.messages import as_prompt, conversation, turn
from rlhf.data.records import Prompt
from rlhf.data.row import Malformed, Row, is_blank, sequence, shown, text
from rlhf.data.source import DataSource, flag, listed
from rlhf.errors import UserError


def named_columns(sample: Row, source: DataSource, setting: str) -> list[str]:
    """The columns that a setting names, as the file spells them."""
    columns = [str(name) for name in listed(getattr(source, setting))]
    for name in columns:
        if sample.get(name, ...) is ...:
            raise UserError(
                f"{sample.place}: there is no column {name!r}, which {flag(setting)} names. "
                f"The columns are {shown(sample.fields)}."
            )
    return [sample.column(name) or name for name in columns]


def only_column(sample: Row, candidates: tuple[str, ...], setting: str) -> str | None:
    """The column that has one of the candidate names, if any. If several do, the user must choose."""
    found = list(dict.fromkeys(column for name in candidates if (column := sample.column(name)) is not None))
    if len(found) > 1:
        raise UserError(f"{sample.place}: any of {shown(found)} could be the {setting}. Choose with {flag(setting)}.")
    return found[0] if found else None


def no_column(sample: Row, setting: str) -> UserError:
    return UserError(
        f"{sample.place}: cannot tell which of the columns {shown(sample.fields)} holds the {setting}. "
        f"Name it with {flag(setting)}. A table needs a header row."
    )


def optional_column(sample: Row, source: DataSource, setting: str, known_names: tuple[str, ...]) -> str | None:
    return next(iter(named_columns(sample, source, setting)), None) or sample.column(*known_names)


def annotator_column(sample: Row, source: DataSource) -> str | None:
    return optional_column(sample, source, "annotator", names.ANNOTATOR)


def reply_column(sample: Row, source: DataSource) -> str | None:
    if source.reply:
        return named_columns(sample, source, "reply")[0]
    if sample.has("q", "a") and not sample.has("b"):
        return sample.column("a")
    return only_column(sample, names.REPLY, "reply")


@dataclass(frozen=True)
class _Layout:
    main: list[str]
    context: list[str]
    system: str | None
    history: str | None
    is_conversation: bool


class PromptColumns:
    """Reads each row's prompt. JSON rows may omit fields, so the columns are resolved once for each set of fields."""

    def __init__(self, sample: Row, source: DataSource, default: list[str] | None = None) -> None:
        self.source = source
        self.named = named_columns(sample, source, "prompt") or default or []
        self.system = named_columns(sample, source, "system")
        self.layouts: dict[tuple[str, ...], _Layout] = {}
        self.columns = self._layout(sample).main

    @classmethod
    def required(cls, sample: Row, source: DataSource, default: list[str] | None = None) -> "PromptColumns":
        """Like the constructor, but a file with no prompt column is an error."""
        if not (prompt := cls(sample, source, default)).columns:
            raise no_column(sample, "prompt")
        return prompt

    def read(self, row: Row) -> Prompt:
        layout = self._layout(row)
        if not layout.main:
            raise Malformed(f"the prompt is missing; the row has {shown(row.fields) or 'nothing'}")
        if layout.is_conversation:
            prompt: Prompt = conversation(row.need(layout.main[0]))
        else:
            values = [row.need(layout.main[0]), *map(row.get, layout.main[1:] + layout.context)]
            prompt = as_prompt(_joined(values), self.source.is_chat)
        if isinstance(prompt, str):
            return prompt
        if layout.history and isinstance(history := row.get(layout.history), list):  # Alpaca's [[question, answer]]
            earlier = (zip(("user", "assistant"), sequence(pair), strict=False) for pair in history)
            prompt = [turn(role, text(content)) for pair in earlier for role, content in pair] + prompt
        system = row.get(layout.system)
        if not is_blank(system) and prompt and prompt[0]["role"] != "system":
            prompt.insert(0, turn("system", text(system)))
        return prompt

    def _layout(self, row: Row) -> _Layout:
        if (layout := self.layouts.get(key := tuple(row.fields))) is None:
            main, context = (self.named, []) if self.named else self._infer(row)
            system = self.system[0] if self.system else row.column(*names.SYSTEM)
            is_conversation = len(main) == 1 and main[0] == row.column(*names.CONVERSATION) and not self.source.prompt
            layout = self.layouts[key] = _Layout(main, context, system, row.column("history"), is_conversation)
        return layout

    def _infer(self, row: Row) -> tuple[list[str], list[str]]:
        context = [column for column in map(row.column, names.CONTEXT) if column and column != self.source.reply]
        if main := only_column(row, names.PROMPT, "prompt"):
            return [main], context
        main = row.column(*names.CONVERSATION, *names.LAST_RESORT_PROMPT)
        return [main] if main else [], context[1:] if main in context else []


def _joined(values: list[Any]) -> Any:
    if len(values) == 1 or isinstance(values[0], list | dict):
        return values[0]
    return "\n\n".join(text(value).strip() for value in values if not is_blank(value))
