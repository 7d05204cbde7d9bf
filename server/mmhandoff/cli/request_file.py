"""A file of requests: JSON Lines, one JSON object, or an array."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.diagnostics.files import encoding_of, json_text, json_values, read_bytes

_RULE = "request_file.malformed"
_FIRST_JSON = re.compile(r"(?:\A|[\r\n])[ \t]*([\[{])")
_SPANS_LINES = re.compile(r"\[|\{[ \t]*[\r\n]")


def read_requests(path: Path) -> list[Any]:
    """The requests in order. A line that cannot be read is an exception, in its place."""
    return parse(read_bytes(path), str(path))


def parse(data: bytes, name: str) -> list[Any]:
    try:
        requests = _requests(data, name)
    except ValueError as error:
        raise InvalidRequestError(_RULE, f"{name}: {error}{_fix(error)}") from None
    if not requests:
        raise InvalidRequestError(_RULE, f"{name} holds no requests")
    return requests


def _requests(data: bytes, name: str) -> list[Any]:
    try:
        values = json_values(data)
    except ValueError:
        # The lines of an array or an indented object are not requests, so they fail together.
        text = data.decode(encoding := encoding_of(data), "replace")
        if (first := _FIRST_JSON.search(text)) and _SPANS_LINES.match(text, first.start(1)):
            if before := text[: first.start()].strip().splitlines():
                cause = f"{before[0]!r:.40} comes before the JSON"
                raise ValueError(f"{cause}; remove any comment or code fence") from None
            raise
        utf8 = json_text(data).encode() if encoding == "utf-16" else data
        return [
            request
            for number, line in enumerate(utf8.splitlines(), 1)
            for request in _line(line, f"{name}, line {number}")
        ]
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _line(line: bytes, where: str) -> list[Any]:
    try:
        return json_values(line)
    except json.JSONDecodeError as error:
        message = f"{where}, column {error.colno}: {error.msg}{_fix(error)}"
        return [InvalidRequestError(_RULE, message)]
    except ValueError as error:
        return [InvalidRequestError(_RULE, f"{where}: {error}")]


def _fix(error: ValueError) -> str:
    """For the slips that the parser reports only as "Expecting" something else."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].rstrip()
    if after.startswith(("#", "//", "/*", "```")):
        return "; remove the comment or code fence"
    if after == "," or (before.endswith(",") and after.startswith(("}", "]"))):
        return "; remove the trailing comma"
    return ""
