"""Parse a generated reply's tokens into its reasoning, its answer and its tool calls."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from rlhf.data.messages import trimmed
from rlhf.data.records import Prompt, Reply
from rlhf.data.row import Malformed
from rlhf.data.template import ANSWER, END_THINK, ESCAPE, HELLO, REASONING, THINK, ChatTemplate, any_of, escaped
from rlhf.data.tools import tool_calls_of


def decode_after(tokenizer: Any, before: list[int], tokens: list[int]) -> str:
    """Decode `tokens` in the context of those `before` them, because some tokenizers drop a text's leading space."""
    start, whole = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (before[-4:], before[-4:] + tokens)
    )
    return whole[len(start) :]


class ReplyParser:
    """Only a control token's id marks structure, never its name as text. A misplaced one stays in the answer."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.control_ids = set(self.tokenizer.convert_tokens_to_ids(template.control_tokens))
        self.control_names = any_of(template.control_tokens)

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """The schema for transformers' `parse_response`: the model's own, or TRL's if it knows the chat template."""
        from trl.chat_template_utils import add_response_schema

        known = SimpleNamespace(chat_template=self.template.original, response_template=None)
        with suppress(ValueError):
            add_response_schema(known)
        return getattr(self.tokenizer, "response_template", None) or known.response_template

    def parse(self, prompt: Prompt, prompt_ids: list[int], tokens: list[int], stop: int | None = None) -> Reply:
        """`tokens` excludes the `stop` token. `stop` is None if the reply was cut off at the token limit."""
        if isinstance(prompt, str):
            return Reply(decode_after(self.tokenizer, prompt_ids, tokens))
        text, before = "", prompt_ids[-4:]
        for control, group in groupby(tokens, self.control_ids.__contains__):
            piece = decode_after(self.tokenizer, before, run := list(group))
            text, before = text + (piece if control else escaped(piece, self.control_names)), before[-4:] + run
        text = text.removesuffix(self.template.answer_affixes[1])
        prompt_text = self.template.render_prompt(prompt) if self.response_template or self._reasoning_tags else ""
        reasoning, answer = self._split_reasoning(prompt_text, text)
        reply = Reply(answer, reasoning=reasoning)
        structured = self.template.control_pattern.search(text) or "tools" in prompt[0]
        if self.response_template and (self._reasoning_tags or structured):
            end = "" if stop is None else self.tokenizer.convert_ids_to_tokens(stop)
            end = end if end in (self.template.end_token, self.template.call_end_token) else ""
            reply = self._by_response_template(prompt_text, text, end, prompt[0].get("tools")) or reply
        calls = json.loads(json.dumps(reply.tool_calls, ensure_ascii=False).replace(ESCAPE, ""))
        answer, reasoning = reply.text.replace(ESCAPE, ""), reply.reasoning.replace(ESCAPE, "")
        return Reply(trimmed(answer, prompt), reasoning=reasoning.strip(), tool_calls=tuple(calls))

    def _by_response_template(self, prompt_text: str, text: str, end: str, tools: Any) -> Reply | None:
        try:
            message = self.tokenizer.parse_response(text + end, self.response_template, prefix=prompt_text, tools=tools)
            calls = tuple(tool_calls_of(message.get("tool_calls")))
        except (ValueError, TypeError, KeyError, RecursionError, Malformed):  # such as a call that is not JSON
            return None
        answer = (message.get("content") or "").removesuffix(end)
        if answer and answer in text:  # restore the first line's indentation, which some schemas strip
            before = text.rpartition(answer)[0]
            answer = before[len(before.rstrip(" \t")) :] + answer
        return Reply(
            answer,
            reasoning=(message.get("reasoning_content") or message.get("thinking") or "").removesuffix(end),
            tool_calls=calls,
        )

    @cached_property
    def _reasoning_tags(self) -> tuple[str, str] | None:
        """The text that the template puts before and after reasoning, or None if it does not support reasoning."""
        turn = self.template.turn(HELLO, Reply(ANSWER, reasoning=REASONING))
        if turn.lost_reasoning:
            return (THINK, END_THINK) if END_THINK in self.template.original else None
        before, _, after = (turn.opening + turn.target).partition(REASONING)
        if before.rstrip().endswith(THINK):
            return THINK, END_THINK
        if turn.opening != self.template.render_prompt(HELLO):  # the generation prompt closes the reasoning block
            return None
        return turn.target.partition(REASONING)[0].strip(), after.partition(ANSWER)[0].strip()

    def _split_reasoning(self, prompt_text: str, text: str) -> tuple[str, str]:
        if self._reasoning_tags and (closer := self._reasoning_tags[1]):
            opener = self._reasoning_tags[0]
            if text.lstrip().startswith(opener) or prompt_text.rstrip().endswith(opener):
                reasoning, _, answer = text.lstrip().removeprefix(opener).partition(closer)
                return reasoning, answer
        return "", text.removeprefix(self.template.answer_affixes[0])

    def parse_tags(self, reply: Reply) -> Reply:
        """Move <think> and <tool_call> blocks from a stored reply's text into its fields, if the template uses them."""
        if "<" not in reply.text or not self.tokenizer.chat_template:
            return reply
        match = re.match(rf"\s*{THINK}(.*?){END_THINK}", reply.text, re.DOTALL)
        if match and self._reasoning_tags and not reply.reasoning:
            reply = replace(reply, text=trimmed(reply.text[match.end() :], HELLO), reasoning=match[1].strip())
        match = re.search(r"(?m)^<tool_call>(?s:.*)</tool_call>\s*\Z", reply.text)
        template = self.template
        if match and "<tool_call>" in template.original and template.renders_tool_calls and not reply.tool_calls:
            with suppress(Malformed):
                calls = tool_calls_of([call.partition("</tool_call>")[0] for call in match[0].split("<tool_call>")[1:]])
                reply = replace(reply, text=reply.text[: match.start()].rstrip(), tool_calls=tuple(calls))
        return reply
