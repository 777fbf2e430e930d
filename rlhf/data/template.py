"""Render conversations with a model's chat template. Its behaviour is discovered by rendering placeholder messages."""

import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from rlhf.data import template_edits
from rlhf.data.records import Message, Reply
from rlhf.data.row import Malformed, Unusable
from rlhf.errors import UserError

# Inserted into a control token's name where a message contains it as text. transformers' `sanitize_control_tokens`
# puts its markers around the name instead, so a template that splits a message at "</think>" would still find it.
ESCAPE = "\U000f0002"
THINK, END_THINK = "<think>", "</think>"
ANSWER, REASONING, ARGUMENT = "Placeholder0answer", "Placeholder0reasoning", "Placeholder0argument"
HELLO: list[Message] = [{"role": "user", "content": "Hello"}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "placeholder0tool", "arguments": {"a": ARGUMENT}}}
RESULT: Message = {"role": "tool", "name": "placeholder0tool", "tool_call_id": "call00001", "content": ANSWER}


class TemplateRejected(UserError):
    """The template raised an error."""


class Turn(NamedTuple):
    """`opening` is the prompt text, including the generation prompt. `target` is the completion, including its EOS."""

    opening: str
    target: str
    lost_reasoning: bool = False


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._problems: dict[tuple[str, ...], Malformed | Unusable | None] = {}

    @cached_property
    def original(self) -> str:
        """The model's template without the edits from `template_edits`."""
        return template_edits.split(template_edits.for_generation(self.tokenizer.chat_template or ""))[1]

    @cached_property
    def control_tokens(self) -> list[str]:
        """Special tokens, and other added tokens that the template writes, such as DeepSeek's turn markers."""
        added = self.tokenizer.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special or token.content in self.original]
        return [token for token in tokens if len(token.strip()) > 1]

    @cached_property
    def control_pattern(self) -> re.Pattern:
        return any_of([*self.control_tokens, *(tag for tag in (THINK, END_THINK) if tag in self.original)])

    def render_prompt(self, messages: list[Message]) -> str:
        return self.render(messages, add_generation_prompt=True)

    def render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        """Apply the chat template. A control token's name inside a message comes out with an `ESCAPE` in it."""
        plain = escaped(messages, self.control_pattern)
        tools = plain[0].pop("tools", None)
        options = {"tools": tools, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            try:
                return self.tokenizer.apply_chat_template(plain, **options)
            except TypeError:  # DeepSeek's templates need a tool call's arguments as a JSON string
                for call in (call["function"] for message in plain for call in message.get("tool_calls", ())):
                    call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
                return self.tokenizer.apply_chat_template(plain, **options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[:8]) + ", ..." * (len(messages) > 8)
            raise TemplateRejected(f"the model's chat template refuses this conversation ({roles}): {error}") from error

    def turn(self, prompt: list[Message], reply: Reply) -> Turn:
        """Render a prompt exactly as it is rendered for generation, and the reply as the completion that follows it."""
        prompt_text = self.render_prompt(prompt)
        target, prompt_text = self._completion(prompt, prompt_text, reply)
        end = self.call_end_token if reply.tool_calls else self.end_token
        target = (target.rpartition(end)[0] if end in target else target) + end
        if reply.cut_off and reply.shown:
            target = target.removesuffix(end).removesuffix(self.answer_affixes[1])
        elif reply.cut_off and REASONING in target:
            target = target.partition(REASONING)[0] + REASONING
        if not reply.reasoning:
            return Turn(prompt_text, target)
        reasoning = escaped(reply.reasoning, self.control_pattern)
        return Turn(prompt_text, target.replace(REASONING, reasoning, 1), lost_reasoning=REASONING not in target)

    def _completion(self, prompt: list[Message], prompt_text: str, reply: Reply) -> tuple[str, str]:
        """The completion, with the `REASONING` placeholder for any reasoning, and the prompt text that it follows."""
        answer = Reply(reply.text, tool_calls=reply.tool_calls).message
        message: Message = {**answer, "reasoning_content": REASONING} if reply.reasoning else answer
        whole = self.render([*prompt, message])
        target = self._after(prompt_text, whole, message)
        if reply.reasoning and target is None and REASONING in whole[len(self.common_prefix(prompt_text, whole)) :]:
            # The generation prompt has an empty <think> block. Drop it, unless chat_template_kwargs were set.
            if not template_edits.has_options(self.tokenizer.chat_template):
                prefix = self.common_prefix(prompt_text, whole.rpartition(REASONING)[0])
                return whole[len(prefix) :], prefix
            return self._completion(prompt, prompt_text, Reply(reply.text, tool_calls=reply.tool_calls))
        if target is None and not reply.reasoning:  # some templates close <think> only if there is reasoning
            thinking: Message = {**answer, "reasoning_content": REASONING}
            target = self._after(prompt_text, self.render([*prompt, thinking]), thinking)
            target = target and target.replace(REASONING, "", 1)
        if target is None:  # the generation prompt has text that a finished turn does not
            alone = self.render([*HELLO, answer])
            head = self.render([*HELLO, Reply(ANSWER).message]).rpartition(ANSWER)[0]
            target = alone[len(self.common_prefix(head, alone)) :]
        return self._with_think_block(prompt_text, target, bool(reply.reasoning)), prompt_text

    def _after(self, prompt_text: str, whole: str, reply: Message) -> str | None:
        """The text after the prompt. Mistral moves the system prompt once a reply follows, so `HELLO` is tried too."""
        if not whole.startswith(prompt_text):
            plain = self.render_prompt(HELLO)
            if plain.rstrip().endswith(THINK) != prompt_text.rstrip().endswith(THINK):
                return None
            prompt_text, whole = plain, self.render([*HELLO, reply])
        return whole[len(prompt_text) :] if whole.startswith(prompt_text) else None

    def _with_think_block(self, prompt_text: str, target: str, reasons: bool) -> str:
        """Restore the <think> block, which DeepSeek R1's and OLMo's templates omit although the model generates it."""
        if REASONING in target or END_THINK in target:
            return target
        if prompt_text.rstrip().endswith(THINK):
            return f"{REASONING * reasons}\n{END_THINK}\n\n{target}"
        if reasons and END_THINK in self.original and not prompt_text.rstrip().endswith(END_THINK):
            return f"{THINK}\n{REASONING}\n{END_THINK}\n\n{target}"
        return target

    def common_prefix(self, first: str, second: str) -> str:
        """The longest common prefix of two texts that does not end inside a control token."""
        pairs = zip(first, second + ESCAPE, strict=False)
        size = next((i for i, (a, b) in enumerate(pairs) if a != b), len(first))
        tokens = (match for text in (first, second) for match in self.control_pattern.finditer(text))
        return first[: min((token.start() for token in tokens if token.start() < size < token.end()), default=size)]

    @cached_property
    def end_token(self) -> str:
        """The EOS token of an assistant turn."""
        from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

        closing = self.render([*HELLO, Reply(ANSWER).message]).rpartition(ANSWER)[2]
        after_question = self.render_prompt(HELLO).rpartition("Hello")[2]
        if closing == after_question and (first := self.control_pattern.search(closing)):
            return first[0]  # this template always adds a generation prompt, which TRL would mistake for the EOS
        if (found := get_chat_template_end_of_turn_token_id(self.tokenizer)) is not None:
            return self.tokenizer.convert_ids_to_tokens(found)
        return self._next_turn_token(Reply(ANSWER).message, HELLO[0])

    @cached_property
    def call_end_token(self) -> str:
        """The EOS token of an assistant turn that has tool calls."""
        if not self.renders_tool_calls:
            return self.end_token
        call = Reply("", tool_calls=(CALL,)).message
        if not self.render([*HELLO, Reply(ANSWER).message]).rpartition(ANSWER)[2].strip():
            return self._next_turn_token(call, RESULT)
        after = self.render([*HELLO, call]).rpartition(RESULT["name"])[2]
        return self.end_token if self.end_token in after else [self.end_token, *self.control_pattern.findall(after)][-1]

    def _next_turn_token(self, reply: Message, following: Message) -> str:
        """The first token of the next turn. GLM has no end-of-turn token, so generation stops at this one."""
        before, after = (self.render([*HELLO, reply, *more]) for more in ([], [following]))
        last = ANSWER if reply["content"] else RESULT["name"]
        found = self.control_pattern.match(after.partition(last)[2].removeprefix(before.partition(last)[2]).lstrip())
        return found[0] if found else self.tokenizer.eos_token

    @cached_property
    def renders_tool_calls(self) -> bool:
        """Whether calls and results are rendered. TRL's `supports_tool_calling` omits the id that Mistral needs."""
        try:
            text = self.render_prompt([*HELLO, Reply("", tool_calls=(CALL,)).message, RESULT])
        except TemplateRejected:
            return False
        return ARGUMENT in text and ANSWER in text

    @cached_property
    def answer_affixes(self) -> tuple[str, str]:
        """The text that the template puts before and after an answer with no reasoning, excluding the EOS token."""
        lead, _, closing = self.turn(HELLO, Reply(ANSWER)).target.partition(ANSWER)
        return lead, closing.removesuffix(self.end_token)

    def for_scoring(self) -> str:
        calls = None
        if self.renders_tool_calls:
            answer, call = (self.render([*HELLO, r.message]) for r in (Reply(ANSWER), Reply("", tool_calls=(CALL,))))
            calls = self.common_prefix(answer.rpartition(ANSWER)[0], call), self.call_end_token
        return template_edits.for_scoring(self.tokenizer.chat_template, self.answer_affixes[0], calls)

    def check(self, messages: list[Message]) -> None:
        """Raise `Malformed` if the template rejects or omits a turn, and `Unusable` if it cannot render tool calls."""
        if any("tools" in message or "tool_calls" in message for message in messages):
            problem = self._problem(messages)
        elif (roles := tuple(message["role"] for message in messages)) in self._problems:
            problem = self._problems[roles]
        else:
            problem = self._problems[roles] = self._problem(messages)
        if problem:
            raise type(problem)(str(problem))

    def _problem(self, messages: list[Message]) -> Malformed | Unusable | None:
        if not self.renders_tool_calls and any(turn["role"] == "tool" or "tool_calls" in turn for turn in messages):
            return Unusable("holds tool calls, which the chat template has no place for")
        marked: list[Message] = [
            {**turn, "content": f"{ANSWER}{i}." if turn["content"] else ""} for i, turn in enumerate(messages)
        ]
        answered = marked[-1]["role"] == "assistant"
        try:
            text = self.render_prompt(marked[:-1] if answered else marked)
            if answered:
                self.render(marked)
        except TemplateRejected as error:
            return Malformed(str(error).rstrip("."))
        for message in marked:
            if message["role"] != "assistant" and message["content"] not in text:
                return Malformed(f"the model's chat template leaves out a {message['role']} turn of this conversation")
        return None

    def renders_tools(self, prompt: list[Message]) -> bool:
        without: Any = {key: value for key, value in prompt[0].items() if key != "tools"}
        return self.render_prompt(prompt) != self.render_prompt([without, *prompt[1:]])


def any_of(tokens: list[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def escaped(value: Any, control_pattern: re.Pattern) -> Any:
    """Copy a JSON value, inserting an `ESCAPE` into every control token's name in its strings."""
    if isinstance(value, str):
        return control_pattern.sub(lambda found: found[0][0] + ESCAPE + escaped(found[0][1:], control_pattern), value)
    if isinstance(value, dict):
        return {escaped(key, control_pattern): escaped(item, control_pattern) for key, item in value.items()}
    return [escaped(item, control_pattern) for item in value] if isinstance(value, list | tuple) else value
