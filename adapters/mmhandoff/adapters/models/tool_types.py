"""The JSON types of tools' parameters, by which a parser casts arguments that were written as text.

transformers reads only a parameter's own `type`. A nested pydantic model has a `$ref` in its place.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mmhandoff.core.errors import InvalidRequestError

_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def read_tools(tools_json: str) -> dict[str, Any]:
    """The tools by name, with each parameter's schema cut down to its types."""
    try:
        functions = [tool.get("function", tool) for tool in json.loads(tools_json or "[]")]
        return {each["name"]: _typed(each["name"], each.get("parameters")) for each in functions}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        message = f"tools is {tools_json!r:.80} but must be a JSON list of functions with names"
        raise InvalidRequestError("sampling.invalid", message, "tools") from None


def _typed(name: str, root: Any) -> dict[str, Any]:
    properties = {
        key: {"type": list(dict.fromkeys(_types(schema, root)))}
        for branch in _branches(root, root, set())
        for key, schema in (branch.get("properties") or {}).items()
    }
    return {"name": name, "parameters": {"properties": properties}}


def _types(schema: Any, root: Any) -> Iterator[str]:
    for branch in _branches(schema, root, set()):
        if declared := branch.get("type"):
            yield from [declared] if isinstance(declared, str) else declared
        else:
            values = [branch["const"]] if "const" in branch else branch.get("enum") or ()
            yield from (_NAMES[type(value)] for value in values)


def _branches(schema: Any, root: Any, seen: set[int]) -> Iterator[Mapping[str, Any]]:
    """A schema, and each that it refers to or combines."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    others = [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key) or ()]
    if (pointer := str(schema.get("$ref"))).startswith("#"):
        others.append(root)
        for step in pointer.split("/")[1:]:
            others[-1] = others[-1].get(step) if isinstance(others[-1], dict) else None
    for other in others:
        yield from _branches(other, root, seen)
