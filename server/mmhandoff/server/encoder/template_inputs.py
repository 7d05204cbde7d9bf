"""Tools, tool calls and template arguments, from their JSON to the shapes that templates take."""

from __future__ import annotations

import json
from typing import Any

from mmhandoff.adapters.interface import TemplateInputs
from mmhandoff.client.fields import invalid
from mmhandoff.v1 import chat_pb2

_MAX_DEPTH = 64  # templates walk these values by recursion


def of_chat(chat: chat_pb2.Chat) -> TemplateInputs:
    tools = _json(chat.tools_json or "[]", "tools")
    if not isinstance(tools, list):
        raise invalid("tools", "is not a JSON array")
    for index, tool in enumerate(tools):
        match tool:
            case {"function": {"name": str()}} if tool.get("type", "function") == "function":
                pass
            case _:
                expected = '{"type": "function", "function": {"name": ...}}'
                raise invalid(f"tools[{index}]", f"must have the form {expected}")
    return TemplateInputs(
        tools=tuple(tools),
        arguments=json_object(chat.template_arguments_json, "chat_template_kwargs"),
        add_generation_prompt=not (chat.omit_generation_prompt or chat.continue_final_message),
        continue_final_message=chat.continue_final_message,
    )


def of_message(message: chat_pb2.ChatMessage, at: str) -> dict[str, Any]:
    """A turn's extras. What was not given is left out, since templates test for presence."""
    for name in ("tool_calls", "reasoning_content"):
        if getattr(message, name) and message.role != "assistant":
            raise invalid(f"{at}.{name}", f"belongs to an assistant, not to {message.role!r}")
    calls = [_call(call, f"{at}.tool_calls[{n}]") for n, call in enumerate(message.tool_calls)]
    extras = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content,
    }
    return {name: value for name, value in extras.items() if value}


def _call(call: chat_pb2.ToolCall, at: str) -> dict[str, Any]:
    arguments = json_object(call.arguments_json.strip(), f"{at}.function.arguments")
    named = {"id": call.id} if call.id else {}
    return {**named, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def json_object(text: str, field: str) -> dict[str, Any]:
    if not isinstance(value := _json(text, field) if text else {}, dict):
        raise invalid(field, "is not a JSON object")
    return value


def _json(text: str, field: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # an escape can spell half a character
    except (ValueError, RecursionError) as error:
        raise invalid(field, f"is not JSON ({error})") from None
    level = [value]
    for _ in range(_MAX_DEPTH):
        holders = (each for each in level if isinstance(each, dict | list))
        level = [v for each in holders for v in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return value
    raise invalid(field, f"is nested more than {_MAX_DEPTH} deep")
