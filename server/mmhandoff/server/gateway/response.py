"""Answers and errors in OpenAI's shapes."""

from __future__ import annotations

import json
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mmhandoff.client.answer import Answer, Delta, ToolCall, openai_usage
from mmhandoff.core.errors import MMHandoffError
from mmhandoff.server.gateway.request import Completion

_Json = dict[str, Any]

_STATUS_BY_CODE = {
    "INVALID_ARGUMENT": 400,
    "OUT_OF_RANGE": 400,
    "PERMISSION_DENIED": 400,  # a host or a file that the caller may not name
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "NOT_FOUND": 503,  # the rows were lost twice
    "DATA_LOSS": 503,
    "DEADLINE_EXCEEDED": 504,
}
_STATUS_BY_RULE = {
    "version.feature_unsupported": 400,
    "auth.api_key": 401,
    "request.unknown_model": 404,
    "request.unknown_route": 404,
    "request.upload_stalled": 408,
    "limit.body_bytes": 413,
    "limit.body_values": 413,
    "lease.encoder_not_allowed": 500,  # the operator's mistake
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def status_of(error: MMHandoffError) -> int:
    return _STATUS_BY_RULE.get(error.rule) or _STATUS_BY_CODE.get(error.code, 500)


def error_body(error: MMHandoffError) -> _Json:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    described = {"message": str(error), "type": kind, "param": error.field or None}
    return {"error": described | {"code": error.rule}}


class Writer:
    """One answer, either whole or a chunk at a time."""

    def __init__(self, asked: Completion, model: str, request_id: str) -> None:
        self._asked = asked
        self._head = {"id": f"chatcmpl-{request_id}", "created": int(time.time()), "model": model}
        # These are by choice.
        self._begun: set[int] = set()
        self._num_calls: defaultdict[int, int] = defaultdict(int)
        self._withheld: defaultdict[int, str] = defaultdict(str)

    def whole(self, answer: Answer) -> _Json:
        choices = []
        for delta in answer.choices:
            said, rest = self._choice(delta)
            for call in said.get("tool_calls", ()):
                del call["index"]
            content = None if "tool_calls" in said or "reasoning" in said else ""
            choices.append(rest | {"message": {"role": "assistant", "content": content} | said})
        return self._head | {"object": "chat.completion", "choices": choices} | self._end(answer)

    def chunks(self, delta: Delta) -> Iterator[_Json]:
        if delta.index not in self._begun:  # OpenAI's client counts a first chunk's log-probs twice
            self._begun.add(delta.index)
            opening = {"index": delta.index, "logprobs": None, "finish_reason": None}
            yield self._chunk([opening | {"delta": {"role": "assistant", "content": ""}}])
        said, rest = self._choice(delta)
        yield self._chunk([rest | {"delta": said}])

    def last_chunks(self, answer: Answer) -> list[_Json]:
        is_wanted = self._asked.include_usage or self._asked.token_ids
        return [self._chunk([]) | self._end(answer)] if is_wanted else []

    def _chunk(self, choices: list[_Json]) -> _Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _choice(self, delta: Delta) -> tuple[_Json, _Json]:
        """What the assistant says, and what stands beside that."""
        index, said = delta.index, dict[str, Any]()
        logprobs = {"content": _logprobs(delta)} if self._asked.logprobs else None
        if self._asked.forces_calls:
            delta = self._as_calls(delta)
        if delta.text:
            said["content"] = delta.text
        if delta.reasoning:  # clients know it by either name
            said["reasoning"] = said["reasoning_content"] = delta.reasoning
        for call in delta.tool_calls:
            if not (self._asked.only_one_call and self._num_calls[index]):
                named = {"index": self._num_calls[index], "id": f"call_{secrets.token_hex(12)}"}
                entry = named | {"type": "function", "function": call._asdict()}
                said.setdefault("tool_calls", []).append(entry)
                self._num_calls[index] += 1
        has_called = delta.finish_reason == "stop" and self._num_calls[index]
        reason = "tool_calls" if has_called else delta.finish_reason
        rest = {"index": index, "logprobs": logprobs, "finish_reason": reason}
        return said, rest | ({"token_ids": delta.token_ids} if self._asked.token_ids else {})

    def _as_calls(self, delta: Delta) -> Delta:
        """Forced calls are given once they are whole. If they are cut short, they stay text."""
        self._withheld[delta.index] += delta.text
        if not delta.finish_reason:
            return replace(delta, text="")
        text = self._withheld.pop(delta.index)
        try:
            calls = tuple(
                ToolCall(each["name"], json.dumps(each["arguments"], ensure_ascii=False))
                for each in json.loads(text)
            )
        except (ValueError, RecursionError):
            return replace(delta, text=text)
        return replace(delta, text="", tool_calls=calls)

    def _end(self, answer: Answer) -> _Json:
        ids = {"prompt_token_ids": answer.handoff.token_ids} if self._asked.token_ids else {}
        return {"usage": openai_usage(answer.usage), **ids}


def _logprobs(delta: Delta) -> list[_Json]:
    count = len(delta.token_ids)
    pieces = delta.pieces or [b""] * count  # a 0.1.0 prefill service sends none
    tops = delta.top_logprobs or [()] * count
    return [
        _token(piece, logprob) | {"top_logprobs": [_token(t.piece, t.logprob) for t in top]}
        for piece, logprob, top in zip(pieces, delta.logprobs, tops, strict=True)
    ]


def _token(piece: bytes, logprob: float) -> _Json:
    return {
        "token": piece.decode(errors="replace"),
        "bytes": list(piece) or None,
        "logprob": max(logprob, _LOWEST_LOGPROB),
    }
