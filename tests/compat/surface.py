"""The public surface, as one fact a line. `make snapshots` runs this to record additions.

A value that ends in "required" is something that a user's program has to supply, so a new one on an
old function, command or protocol breaks that program just as a removal would.
"""

import dataclasses
import dis
import importlib
import inspect
import os
import pkgutil
import sys
from pathlib import PurePath
from typing import Literal, get_args, get_origin, get_type_hints

import tomllib
import typer

import mmhandoff.adapters
from mmhandoff.adapters import family, interface
from mmhandoff.cli.main import app
from tests.compat.rule_ids import rule_ids
from tests.support.services import ROOT

PATH = ROOT / "tests/compat/surface.txt"
RELEASED = sorted(PATH.parent.glob("golden/*/surface.txt"))
# These took one value when they were released. Their lines stay, and each has another beside it.
_RELEASED_SINGLE = {
    *(f"mmhandoff {name}(--prefill)" for name in ("check", "run", "serve", "dynamo generate")),
    "mmhandoff dynamo encode(--encoder)",
}
_PROTOCOL_METHODS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__"}


def current():
    facts = {}
    for module, names in _public_modules():
        for name in names:
            facts |= describe(f"{module.__name__}.{name}", getattr(module, name))
    facts["mmhandoff.core.Version(minor)"] = "argument 1, default the newest"  # it is meant to rise
    facts |= describe_command("mmhandoff", typer.main.get_command(app))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    facts |= {f"extra {name}": "name" for name in project["optional-dependencies"]}
    for group, entries in project["entry-points"].items():
        facts |= {f"entry point {group} {name}": "name" for name in entries}
    return facts | {
        f"rule {id}": "name" for id in rule_ids("proto", "client", "adapters", "server")
    }


def _public_modules():
    adapters = pkgutil.iter_modules(mmhandoff.adapters.__path__, "mmhandoff.adapters.")
    for name in ["mmhandoff.core", "mmhandoff.client", *(m.name for m in adapters if m.ispkg)]:
        module = importlib.import_module(name)
        yield module, getattr(module, "__all__", ())
    yield interface, interface.__all__
    yield family, family.__all__


def describe(path, found):
    if inspect.isclass(found):
        return _class(path, found)
    if inspect.isroutine(found):
        return _function(path, found)
    return {path: "name"}


def _function(path, function, suffix=""):
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    # A wrapper's own kind counts, but it has the arguments of what it wraps.
    return {path: kind + suffix} | _arguments(path, function)


def _arguments(path, function):
    facts = {}
    given = inspect.signature(function).parameters.values()
    for index, each in enumerate(each for each in given if each.name != "self"):
        if each.name.startswith("_"):
            continue
        place = "keyword" if each.kind == each.KEYWORD_ONLY else f"argument {index}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts[f"{path}({each.kind.description})"] = "name"
        elif each.default is each.empty:
            facts[f"{path}({each.name})"] = f"{place}, required"
        else:
            facts[f"{path}({each.name})"] = f"{place}, default {_shown(each.default)}"
    return facts


def _shown(default):
    if isinstance(default, list) and len(default) == 1:  # of a flag that may be repeated
        return _shown(default[0])
    if isinstance(default, PurePath):
        return repr(os.fspath(default))
    is_plain = isinstance(default, str | bytes | int | float | tuple | None)
    return repr(default) if is_plain else "an object"


def _class(path, kind):
    ours = [each for each in kind.__mro__ if each.__module__ in _homes(kind)]
    is_protocol = getattr(kind, "_is_protocol", False)
    suffix = ", required" if is_protocol else ""
    facts = {path: "class"}
    for base in kind.__mro__[1:]:
        if issubclass(base, BaseException | tuple):
            facts[f"{path} is {base.__name__}"] = "name"
    init = next((vars(each)["__init__"] for each in ours if "__init__" in vars(each)), None)
    if issubclass(kind, tuple) or (init and not is_protocol):
        facts |= _arguments(path, kind)

    attributes = {name for each in ours for name in inspect.get_annotations(each)}
    if init and not dataclasses.is_dataclass(kind):
        stores = (each for each in dis.get_instructions(init) if each.opname == "STORE_ATTR")
        attributes |= {each.argval for each in stores}
    for name in attributes | {name for each in ours for name in vars(each)}:
        if name[0] == "_" and name not in _PROTOCOL_METHODS:
            continue
        member = getattr(kind, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            facts |= _function(f"{path}.{name}", member, suffix)
        else:
            is_constant = isinstance(member, str) and not dataclasses.is_dataclass(kind)
            facts[f"{path}.{name}"] = repr(member) if is_constant else f"attribute{suffix}"
    return facts


def _homes(kind):
    modules = {each.__module__ for each in kind.__mro__}
    return {kind.__module__} | {name for name in modules if name.startswith("mmhandoff.")}


def describe_command(path, command):
    facts = {path: "command"}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        is_argument = each in arguments
        names = [f"argument {arguments.index(each)}"] if is_argument else each.opts
        kind = "switch" if getattr(each, "is_flag", False) else "value"
        if each.multiple and f"{path}({names[0]})" in _RELEASED_SINGLE:
            facts[f"{path}({names[0]}) may be repeated"] = "name"
        else:
            kind += ", repeatable" * (each.multiple or each.nargs == -1)
        default = "required" if each.required else f"default {_shown(each.default)}"
        for name in [*names, *each.secondary_opts]:
            facts[f"{path}({name})"] = f"{kind}, {default}"
        hint = get_type_hints(command.callback).get(each.name)
        for choice in get_args(hint) if get_origin(hint) is Literal else ():
            facts[f"{path}({names[0]}) takes {choice}"] = "name"
        if each.envvar:
            facts[f"{path}({names[0]}) reads {each.envvar}"] = "name"
    for name, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            facts |= describe_command(f"{path} {name}", child)
    return facts


def breaks(old, new):
    """What would fail a program that was written against `old`."""
    found = []
    for path, was in old.items():
        now = new.get(path)
        is_relaxed = was.endswith(", required") and str(now).startswith(was[: -len("required")])
        if now != was and not is_relaxed:
            found.append(f"{path} was {was}, and is now {now or 'gone'}")
    for path, now in new.items():
        owner = path.rpartition("(" if path.endswith(")") else ".")[0]
        # Whoever implements a protocol's method has to take every argument, optional or not.
        is_demanded = now.endswith("required") or old.get(owner, "").endswith("required")
        if path not in old and owner in old and is_demanded:
            found.append(f"{path} is new, and existing programs do not provide for it")
    return found


def recorded(path=PATH):
    return dict(line.split(": ", 1) for line in path.read_text().splitlines())


def breaks_of(facts, take_back=False):
    """With `take_back`, only what has been released is held to."""
    snapshots = RELEASED if take_back else [*RELEASED, PATH]
    return sorted({line for path in snapshots for line in breaks(recorded(path), facts)})


if __name__ == "__main__":
    facts = current()
    if broken := breaks_of(facts, take_back="--break" in sys.argv):
        sys.exit("\n".join(["These changes would break users' programs:", *broken]))
    PATH.write_text("".join(f"{path}: {facts[path]}\n" for path in sorted(facts)))
