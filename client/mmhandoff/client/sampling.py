"""The part of a chat body that the prefill service needs, as a wire message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmhandoff.client.fields import (
    Request,
    as_flag,
    as_integer,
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
from mmhandoff.core.sampling import Sampling
from mmhandoff.v1 import prefill_pb2

_LENGTHS = ("max_tokens", "max_completion_tokens")
_NUMBERS = (
    *("temperature", "top_p", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)


def read_sampling(request: Request) -> prefill_pb2.Sampling:
    body = known_fields(request)
    sampling = prefill_pb2.Sampling()
    if len({repr(body[name]) for name in _LENGTHS if name in body}) > 1:
        raise invalid("max_tokens", "differs from max_completion_tokens; give one of them")
    for name in body.keys() & _LENGTHS:
        sampling.max_tokens = as_integer(body[name], name, 1, 2**32)
    for name in _NUMBERS:
        if name in body:
            setattr(sampling, name, as_number(body[name], name))
    if body.get("logprobs"):
        sampling.top_logprobs = 0
    for name in ("min_tokens", "top_logprobs", "n"):
        if name in body:
            setattr(sampling, name, as_integer(body[name], name, 0, 2**32))
    # vLLM writes "no cut" as -1 or 0. It is not sent, since 0.1.0 would then sample.
    if (top_k := as_integer(body.get("top_k", 0), "top_k", -1, 2**32)) > 0:
        sampling.top_k = top_k
    if "seed" in body:
        sampling.seed = as_integer(body["seed"], "seed", -(2**63), 2**63)
    for token, bias in as_object(body.get("logit_bias", {}), "logit_bias").items():
        sampling.logit_bias[_token_id(token, "logit_bias")] = as_number(bias, "logit_bias")
    _read_ending(body, sampling)
    _read_form(body, sampling)
    Sampling.from_proto(sampling)  # a wrong value is refused before any media is encoded
    return sampling


def _read_ending(body: Mapping[str, Any], sampling: prefill_pb2.Sampling) -> None:
    stop = body.get("stop", [])
    stops = stop if isinstance(stop, list | tuple) else [stop]
    sampling.stop.extend(as_text(each, "stop") for each in stops)
    token_ids = as_list(body.get("stop_token_ids", []), "stop_token_ids")
    sampling.stop_token_ids.extend(_token_id(each, "stop_token_ids") for each in token_ids)
    sampling.ignore_eos = as_flag(body.get("ignore_eos", False), "ignore_eos")


def _read_form(body: Mapping[str, Any], sampling: prefill_pb2.Sampling) -> None:
    sampling.json_schema = _schema(body.get("response_format", {"type": "text"}))
    skips = as_flag(body.get("skip_special_tokens", True), "skip_special_tokens")
    sampling.keep_special_tokens = not skips
    sampling.parse_response = as_flag(body.get("parse_response", False), "parse_response")
    if sampling.parse_response and body.get("tools") and body.get("tool_choice") != "none":
        sampling.tools_json = as_json(as_list(body["tools"], "tools"), "tools")


def _schema(value: object) -> str:
    form = as_object(value, "response_format")
    kind = form.get("type")
    if kind in ("text", "json_object"):
        refuse_others(form, ("type",), "response_format")
        return "" if kind == "text" else '{"type": "object"}'
    if kind != "json_schema":
        message = f"response_format has type {kind!r:.50}, not text, json_object or json_schema"
        raise unsupported("response_format.type", message)
    refuse_others(form, ("type", "json_schema"), "response_format")
    at = "response_format.json_schema"
    named = as_object(form.get("json_schema"), at)
    refuse_others(named, ("schema", "name", "description", "strict"), at)
    as_object(named.get("schema"), f"{at}.schema")
    return as_json(named["schema"], f"{at}.schema")


def _token_id(value: object, field: str) -> int:
    """The keys of a JSON object are strings."""
    is_digits = isinstance(value, str) and value.isdecimal() and len(value) <= 10
    return as_integer(int(str(value)) if is_digits else value, f"a token of {field}", 0, 2**32)
