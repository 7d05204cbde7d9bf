"""Finds rule ids in the source."""

import ast
import re
from dataclasses import fields

from mmhandoff.core import Limits
from tests.support.services import ROOT

_ID = re.compile(r"[a-z_]+\.[a-z_]+")
_LIMITS = {each.name for each in fields(Limits)}


def rule_ids(*folders, skip=()):
    """Each id, with the names of the classes that it is given to, such as `Violation`."""
    found = {}
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        if str(path.relative_to(ROOT)).startswith(skip):
            continue
        for call in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(call, ast.Call) and call.args):
                continue
            name = ast.unparse(call.func).rpartition(".")[2]
            first = getattr(call.args[0], "value", None)
            if not isinstance(first, str):
                continue
            if name in ("violation", "enforce") and f"max_{first}" in _LIMITS:
                found.setdefault(f"limit.{first}", set()).add("LimitExceededError")
            elif name.endswith(("Error", "Violation")) and _ID.fullmatch(first):
                found.setdefault(first, set()).add(name)
            elif name == "Patience":
                found.setdefault(first, set()).add("DeadlineExceededError")
    return found
