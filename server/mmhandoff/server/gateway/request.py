"""From what an OpenAI client sent to what the SDK is asked, with OpenAI's defaults filled in."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmhandoff.client.fields import as_flag, as_list, as_object, invalid, unsupported
from mmhandoff.core.errors import LimitExceededError
from mmhandoff.v1 import prefill_pb2

_TO_THE_END = 2**32 - 1  # the prefill service cuts this to what the context has left
_MAX_VALUES = 1 << 19
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`body` is for the SDK. The rest says how its answer is to be written."""

    body: dict[str, Any]
    stream: bool
    include_usage: bool
    logprobs: bool
    token_ids: bool
    only_one_call: bool
    forces_calls: bool  # the text is then a JSON array of calls


def read_body(data: bytes | bytearray) -> dict[str, Any]:
    # A parsed value takes tens of times its bytes, and holds up every other request meanwhile.
    if (count := sum(map(data.count, b",[{"))) > _MAX_VALUES:
        message = f"the body has {count} commas and brackets, but the limit is {_MAX_VALUES}"
        raise LimitExceededError("limit.body_values", message)
    try:
        return as_object(json.loads(data), "the body")
    except (ValueError, RecursionError) as error:
        raise invalid("the body", f"is not JSON ({error})") from None


def read_completion(
    sent: Mapping[str, Any], prefill: prefill_pb2.PrefillServiceInfoResponse
) -> Completion:
    recommended = {field.name: value for field, value in prefill.checkpoint_sampling.ListFields()}
    body = {"temperature": 1.0} | recommended | dict(sent)
    if not body.keys() & {"max_tokens", "max_completion_tokens"}:
        body["max_tokens"] = _TO_THE_END
    only_one_call = not as_flag(body.get("parallel_tool_calls", True), "parallel_tool_calls")
    forced = _forced_tools(body)
    if forced:
        try:
            schema = _schema_of_calls(forced, only_one_call or body["tool_choice"] != "required")
        except RecursionError:
            raise invalid("tools", "is nested too deeply") from None
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        body["tool_choice"] = "auto"
    body.setdefault("parse_response", _parses(body, "parse_response" in prefill.info.features))
    options = as_object(body.get("stream_options", {}), "stream_options")
    logprobs = as_flag(body.get("logprobs", bool(body.get("top_logprobs"))), "logprobs")
    if body.get("top_logprobs") and not logprobs:
        raise invalid("top_logprobs", "cannot go with logprobs: false")
    return Completion(
        body=body,
        stream=as_flag(body.get("stream", False), "stream"),
        include_usage=as_flag(options.get("include_usage", False), "stream_options.include_usage"),
        logprobs=logprobs,
        token_ids=as_flag(body.pop("return_token_ids", False), "return_token_ids"),
        only_one_call=only_one_call,
        forces_calls=bool(forced),
    )


def _is_constrained(body: Mapping[str, Any]) -> bool:
    form = as_object(body.get("response_format", {"type": "text"}), "response_format")
    return form.get("type") != "text"


def _parses(body: Mapping[str, Any], can_parse: bool) -> bool:
    """JSON is written from the first token on, so such an answer has nothing to take apart."""
    if _is_constrained(body):
        return False
    wants_calls = body.get("tools") and body.get("tool_choice") != "none"
    if wants_calls and not can_parse and "parse_response" not in body:
        raise unsupported(
            "tools",
            "this prefill service cannot parse this model's tool calls. If the model's chat "
            'template takes tools at all, force a call with tool_choice, or send "parse_response": '
            "false to get plain text",
        )
    return can_parse


def _forced_tools(body: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The functions of which the answer must call one. Empty: the model decides."""
    match choice := body.get("tool_choice", "auto"):
        case "auto" | "none":
            return []
        case "required" | {"type": "function", "function": {"name": str()}}:
            pass
        case _:
            problem = 'must be "auto", "none", "required" or {"type": "function", "function": ...}'
            raise invalid("tool_choice", problem)
    if _is_constrained(body):
        raise invalid("response_format", "cannot go with a tool_choice that forces a call")
    functions = [
        as_object(as_object(tool, f"tools[{n}]").get("function"), f"tools[{n}].function")
        for n, tool in enumerate(as_list(body.get("tools", []), "tools"))
    ]
    if choice != "required":
        functions = [each for each in functions if each.get("name") == choice["function"]["name"]]
    if not functions:
        raise invalid("tool_choice", "asks for a function that is not among the tools")
    return list(functions)


def _schema_of_calls(functions: Sequence[Mapping[str, Any]], only_one: bool) -> dict[str, Any]:
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.get("name")},
                "arguments": _moved(
                    {"type": "object"}
                    | as_object(function.get("parameters", _NO_ARGUMENTS), "tools"),
                    f"#/items/anyOf/{number}/properties/arguments",
                ),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, function in enumerate(functions)
    ]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    return schema | {"maxItems": 1} if only_one else schema


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts still hold once it stands at `root`."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(value, root) for name, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    if isinstance(moved.get("$id"), str):  # references would be taken from there
        del moved["$id"]
    return moved
