"""`--config FILE`: YAML whose keys are the command's flags.

The file is read as nodes, and not as values. So each scalar is still the text that was typed, for
its flag to parse, and YAML never makes a number of `1.10` or a boolean of `no`.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
import yaml

from mmhandoff.cli.options import STARTED_HERE
from mmhandoff.cli.variables import variable
from mmhandoff.core import InvalidRequestError
from mmhandoff.core.spelling import did_you_mean
from mmhandoff.diagnostics.files import json_text, name_of, read_bytes

_JSON_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?|true|false")
# What to do about a line that YAML refuses, since its own messages seldom say.
_FIXES = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^```": "remove the code fence",
    r"\xa0": "replace the no-break space with a plain space",
    r"^ *[\w-]+:[^\s:]+\s*$": "put a space after the key's colon",
    r"[:-] +([@*%`]|\[[0-9a-f]*:)": "put the value in quotes",  # such as @FILE and [::1]:50051
}


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_config(context: typer.Context, path: Path) -> dict[str, Any]:
    """The text of each setting, or a list of texts, by the name of its parameter."""
    try:
        text = json_text(read_bytes(path))
        # The loader in pure Python refuses a tab after a colon, or at the end of a line.
        return _settings(context, yaml.compose(text, yaml.CSafeLoader))
    except InvalidRequestError as error:
        raise typer.BadParameter(error.message) from None
    except _Mistake as error:
        problem = f", {error}"
    except yaml.MarkedYAMLError as error:
        problem = f", {_syntax_error(error, text)}"
    except RecursionError:
        problem = ": it is nested too deeply"
    except (yaml.YAMLError, ValueError) as error:
        problem = f": {str(error).splitlines()[0]}"
    raise typer.BadParameter(name_of(path) + problem)


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    index = error.problem_mark.line if error.problem_mark else 0
    began = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f"{error.context}{began}, " if error.context else ""
    # The line before too: one that lacks a plain ": " is found wrong only on the next line.
    lines = text.split("\n")[max(index - 1, 0) : index + 1]
    fixes = (fix for form, fix in _FIXES.items() if any(re.search(form, each) for each in lines))
    problem = f"line {index + 1}: this is not valid YAML ({context}{error.problem})"
    return "; ".join([problem, *fixes])


def _settings(context: typer.Context, root: yaml.Node | None) -> dict[str, Any]:
    if root is None or _is_null(root):  # every line is a comment
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise _Mistake(root, "expected flag names with values, as in 'max-requests: 64'")
    flags, settings = _flags_of(context.command), {}
    for key, node in _entries(root):
        if not (flag := flags.get(key.value.replace("_", "-"))):
            raise _Mistake(key, _unknown_key(context, key.value))
        if flag.name in settings:
            raise _Mistake(key, f"the key {key.value!r} is given twice")
        settings[flag.name] = _value(flag, key.value, node)
        try:  # here, since the parser's own error would blame a flag that nobody typed
            flag.process_value(context, settings[flag.name])
        except typer.BadParameter as error:
            raise _Mistake(node, f"{key.value}: {error.message}") from None
    # These would reach a started service as flags, and so beat the variables that it inherits.
    for flag in flags.values():
        if flag.rich_help_panel == STARTED_HERE and os.environ.get(variable(flag.name)):
            settings.pop(flag.name, None)
    return settings


def _flags_of(command: Any) -> dict[str, Any]:
    return {each.opts[0].removeprefix("--"): each for each in command.params if not each.is_eager}


def _entries(mapping: yaml.MappingNode) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
    seen = set()
    for key, node in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Mistake(key, "a key must be a name")
        if key.value in seen:
            raise _Mistake(key, f"the key {key.value!r} is given twice")
        seen.add(key.value)
        yield key, node


def _unknown_key(context: typer.Context, key: str) -> str:
    flags, problem = _flags_of(context.command), f"unknown key {key!r}"
    name = key.replace("_", "-")
    for own, flag in flags.items():
        if f"--{name}" in flag.secondary_opts:
            return f"{problem}; write '{own}: false'"
    for other, command in getattr(context.find_root().command, "commands", {}).items():
        if other in ("encoder", "prefill") and name in _flags_of(command):
            return f"{problem}; it is a setting of `mmhandoff {other}`"
    return problem + did_you_mean(key, flags)


def _value(flag: Any, key: str, node: yaml.Node) -> str | list[str]:
    if flag.name == "engine_args" and isinstance(node, yaml.MappingNode):
        return json.dumps(_as_json(node))
    if flag.multiple:
        if isinstance(node, yaml.ScalarNode) and not node.style and "," in node.value:
            raise _Mistake(node, f"{key} has a comma; write a list as [a, b], or quote one value")
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [_text(key, each, "a value or a list of values") for each in nodes]
    return _text(key, node, "a mapping" if flag.name == "engine_args" else "one value")


def _text(key: str, node: yaml.Node, expected: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        found = "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
        raise _Mistake(node, f"{key} takes {expected}, not {found}")
    if _is_null(node):  # as text, `api-key: null` would make that word the key
        raise _Mistake(node, f"{key} has no value; give one, or remove the key")
    if node.tag.startswith("!"):
        raise _Mistake(node, f"the value of {key} begins with '!'; put the value in quotes")
    if not node.style and node.end_mark.line > node.start_mark.line:
        raise _Mistake(node, f"the value of {key} runs on into the next line, which is indented")
    return str(node.value).removesuffix("\n")  # which YAML leaves on a value under > or |


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _as_json(node: yaml.Node) -> Any:
    """No flag gives the types of an engine's arguments, so they are typed as JSON would be."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_json(each) for key, each in _entries(node)}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_as_json, node.value))
    if _is_null(node):
        return None
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style
    if is_plain and _JSON_SCALAR.fullmatch(node.value.lower()):
        return json.loads(node.value.lower())
    if not node.tag.endswith(":str"):
        fix = "quote it if it is text, or write true, false or a plain number"
        raise _Mistake(node, f"{node.value!r} in engine-args is ambiguous; {fix}")
    return node.value
