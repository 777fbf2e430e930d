"""Normalise tool schemas and tool calls into the form that chat templates take."""

import json
from typing import Any

from rlhf.data.row import Malformed, is_blank, short_repr, text, unpacked


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Parse a row's tools as JSON schemas. Anything else, such as a `Tools` column of plain words, gives no tools."""
    value = unpacked(value)
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        raise Malformed(f"the tools are not valid JSON: {short_repr(value)}")
    tools = [unpacked(tool) for tool in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        return []
    return _as_json([{"type": "function", "function": tool} if "name" in tool else tool for tool in tools])


def tool_calls_of(value: Any) -> list[dict[str, Any]]:
    if is_blank(value := unpacked(value)):
        return []
    return _as_json([_tool_call(unpacked(call)) for call in (value if isinstance(value, list | tuple) else [value])])


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise Malformed(f"expected a tool call with a name and arguments, not {short_repr(call)}")
    # OpenAI's API sends the arguments as a JSON string, which a template would quote a second time.
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise Malformed(f"the arguments of a tool call must be a JSON object, not {short_repr(arguments)}")
    named = {"id": text(call["id"])} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": text(function["name"]), "arguments": arguments}}


def _as_json(value: Any) -> Any:
    try:
        return json.loads(text(json.dumps(value, ensure_ascii=False, default=str)))
    except (TypeError, RecursionError) as error:
        raise Malformed(f"expected JSON values, not {short_repr(value)}") from error


def calls_as_text(calls: Any) -> list[str]:
    """Tool calls as `name(arguments)`, for a reader with no chat template: a person, a judge or a BERT-style model."""
    functions = (call["function"] for call in calls or ())
    return [f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})" for function in functions]
