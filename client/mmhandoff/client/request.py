"""The part of a chat body that the encoder needs, as a wire message and uploads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmhandoff.client.fields import (
    Request,
    as_flag,
    as_json,
    as_list,
    as_number,
    as_object,
    as_text,
    invalid,
    known_fields,
    refuse_others,
    unsupported,
)
from mmhandoff.client.parts import SOURCE_KEYS, PartReader
from mmhandoff.client.upload import Upload
from mmhandoff.core import features
from mmhandoff.rpc.offload import LARGE
from mmhandoff.v1 import chat_pb2

_REASONING = ("reasoning_content", "reasoning")  # servers differ in what they call it
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", *_REASONING)
_REPEATS = ("parsed", "parsed_arguments")  # OpenAI's client adds these, of content and arguments
_VALUE_WEIGHT = 256  # of each JSON value, since it is read in Python


@dataclass(frozen=True)
class ChatUpload:
    chat: chat_pb2.Chat
    uploads: list[Upload]  # in prompt order


def read_chat(request: Request, local_files: bool = True) -> ChatUpload:
    """Turn a chat body into a `Chat` and its uploads. It reads local files, so it blocks."""
    body = known_fields(request)
    options = as_object(body.get("mm_processor_kwargs", {}), "mm_processor_kwargs")
    tools = as_list(body.get("tools", []), "tools")
    continues = as_flag(body.get("continue_final_message", False), "continue_final_message")
    opens = as_flag(body.get("add_generation_prompt", not continues), "add_generation_prompt")
    if continues and opens:
        raise invalid("add_generation_prompt", "cannot be true with continue_final_message")
    chat = chat_pb2.Chat(
        video_pruning_rate=as_number(body.get("video_pruning_rate", 0), "video_pruning_rate"),
        cache_salt=as_text(body.get("cache_salt", ""), "cache_salt"),
        tools_json=as_json(tools, "tools") if tools else "",
        template_arguments_json=_template_arguments(body),
        continue_final_message=continues,
        omit_generation_prompt=not (continues or opens),
    )
    messages = body.get("messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise invalid("messages", "must be a list of at least one message")
    parts = PartReader(local_files, options, body.get("media_io_kwargs", {}))
    for index, entry in enumerate(messages):
        chat.messages.append(_message(entry, f"messages[{index}]", parts))
    chat.processor_options_json = as_json(parts.finish(chat), "mm_processor_kwargs")
    chat.required_features.extend(features.of_chat(chat))
    return ChatUpload(chat, parts.uploads)


def weight_of_body(body: object) -> int:
    """An estimate of `read_chat`'s work, for `off_loop`. A string that may be a path is large."""
    weight, unseen = 0, [("", body)]
    while unseen and weight < LARGE:
        name, value = unseen.pop()
        if isinstance(value, str):
            is_url = value.startswith(("data:", "http://", "https://"))
            weight += LARGE if name in SOURCE_KEYS and not is_url else len(value)
        elif isinstance(value, bytes | bytearray):
            weight += len(value)
        elif isinstance(value, dict | list):
            if (weight := weight + _VALUE_WEIGHT * len(value)) < LARGE:
                unseen += value.items() if isinstance(value, dict) else [(name, v) for v in value]
        elif not isinstance(value, int | float | None):
            return LARGE
    return weight


def _template_arguments(body: Mapping[str, Any]) -> str:
    arguments = as_object(body.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if "reasoning_effort" in body:
        effort = as_text(body["reasoning_effort"], "reasoning_effort")
        if arguments.setdefault("reasoning_effort", effort) != effort:
            raise invalid("reasoning_effort", "differs from the one in chat_template_kwargs")
    return as_json(arguments, "chat_template_kwargs") if arguments else ""


def _message(entry: object, at: str, parts: PartReader) -> chat_pb2.ChatMessage:
    message = as_object(entry, at)
    refuse_others(message, (*_MESSAGE_KEYS, *_REPEATS), at)
    role = as_text(message.get("role"), f"{at}.role")
    thoughts = {as_text(message.get(name, ""), f"{at}.{name}") for name in _REASONING} - {""}
    if len(thoughts) > 1:
        raise invalid(f"{at}.reasoning", "differs from reasoning_content; give one of them")
    calls = as_list(message.get("tool_calls", []), f"{at}.tool_calls")
    turn = chat_pb2.ChatMessage(
        role=role,
        name=as_text(str(message.get("name", "")), f"{at}.name"),
        tool_calls=[_tool_call(call, f"{at}.tool_calls[{n}]") for n, call in enumerate(calls)],
        tool_call_id=as_text(str(message.get("tool_call_id", "")), f"{at}.tool_call_id"),
        reasoning_content="".join(thoughts),
    )
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, str):
        turn.text = as_text(content, f"{at}.content")
    elif isinstance(content, list | tuple):
        for number, part in enumerate(content):
            turn.parts.append(parts.read(part, f"{at}.content[{number}]"))
    else:
        raise invalid(f"{at}.content", "must be a string or a list of parts")
    return turn


def _tool_call(entry: object, at: str) -> chat_pb2.ToolCall:
    call = as_object(entry, at)
    if (kind := call.get("type", "function")) != "function":
        raise unsupported(f"{at}.type", f"{at} has type {kind!r:.50}, which is not function")
    refuse_others(call, ("id", "type", "function", "index"), at)  # a stream gives it an index
    function = as_object(call.get("function"), f"{at}.function")
    refuse_others(function, ("name", "arguments", *_REPEATS), f"{at}.function")
    arguments = function.get("arguments", "")
    write = as_text if isinstance(arguments, str) else as_json
    return chat_pb2.ToolCall(
        id=as_text(call.get("id", ""), f"{at}.id"),
        name=as_text(function.get("name"), f"{at}.function.name"),
        arguments_json=write(arguments, f"{at}.function.arguments"),
    )
