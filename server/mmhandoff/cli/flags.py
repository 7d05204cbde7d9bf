"""Makes a Typer command of a function whose parameters may be dataclasses. Each field is a flag.

A parameter that is not annotated with its option is a setting: it has a line in
setting_help.py, and an MMHANDOFF_* variable.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import is_dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from mmhandoff.cli.setting_help import HELP, SECTION_OF
from mmhandoff.cli.sizes import format_size, parse_size
from mmhandoff.cli.terminal import needing
from mmhandoff.cli.variables import variable
from mmhandoff.core.tensor import ROW_DTYPES

_MAY_BE_ZERO = (
    "reserve_seconds",
    "drain_seconds",
    "keepalive_seconds",
    "cache_bytes",
    "inline_bytes",
    "prefix_cache_bytes",
    "decode_threads",
    "batch_patches",
)
_REPEATABLE = tuple[str, ...]


def _engines(context: typer.Context) -> list[str]:
    group = "mmhandoff.encoders" if context.info_name == "encoder" else "mmhandoff.engines"
    return sorted(metadata.entry_points(group=group).names)


# For help and completion. The service checks these values, and names the cause if one is wrong.
CHOICES: dict[str, Callable[..., list[str]]] = {
    "engine": _engines,
    "dtype": lambda: ["auto", *ROW_DTYPES],
}


def _use_config(context: typer.Context, path: Path | None) -> None:
    if path and not context.resilient_parsing:
        with needing("server"):
            from mmhandoff.cli.config_file import read_config
        context.default_map = read_config(context, path)


_CONFIG = typer.Option(
    help="A YAML file whose keys are these flags' names, as in `max-requests: 64`. "
    "A flag wins over its variable, and a variable over the file.",
    is_eager=True,
    callback=_use_config,
)


def command(
    function: Callable[..., None],
    without: Collection[str] = (),
    own_help: Mapping[str, str] = {},
    takes_config: bool = False,
) -> Callable[..., None]:
    """The fields in `without` get no flag, and keep their defaults."""

    def run(**given: Any) -> None:
        _call(function, given)

    flags = [flag for flag in _flags(function, {**HELP, **own_help}) if flag.name not in without]
    if takes_config:
        config = inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None)
        flags.insert(0, config.replace(annotation=Annotated[Path | None, _CONFIG]))
    run.__doc__ = function.__doc__
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _flags(target: Any, help: Mapping[str, str]) -> Iterator[inspect.Parameter]:
    for each in inspect.signature(target, eval_str=True).parameters.values():
        each = each.replace(kind=each.KEYWORD_ONLY)
        if is_dataclass(each.annotation):
            yield from _flags(each.annotation, help)
        elif get_origin(each.annotation) is Annotated:
            yield each
        else:
            yield _setting(each, help[each.name])


def _setting(parameter: inspect.Parameter, help: str) -> inspect.Parameter:
    name, hint, default = parameter.name, parameter.annotation, parameter.default
    if hint == _REPEATABLE:
        hint, default = list[str] | None, None

    def in_range(context: typer.Context, number: float) -> Any:
        source = context.get_parameter_source(name)
        if source and source.name == "DEFAULT":
            return default  # the very object, which may be a `Default`
        if not (0 < number < math.inf or (number == 0 and name in _MAY_BE_ZERO)):
            raise typer.BadParameter(f"{number} is not a positive number")
        return number

    is_size = name.endswith("_bytes")
    option = typer.Option(
        help=help,
        envvar=variable(name),
        parser=parse_size if is_size else None,
        show_default=format_size(default) if is_size else True,
        autocompletion=CHOICES.get(name),
        callback=in_range if hint in (int, float) else None,
        rich_help_panel=SECTION_OF[name],
    )
    return parameter.replace(annotation=Annotated[hint, option], default=default)


def _call(target: Any, given: dict[str, Any]) -> Any:
    arguments = {}
    for name, each in inspect.signature(target, eval_str=True).parameters.items():
        if is_dataclass(each.annotation):
            arguments[name] = _call(each.annotation, given)
        elif each.annotation == _REPEATABLE:
            arguments[name] = tuple(given[name] or ())
        elif name in given:
            arguments[name] = given[name]
    return target(**arguments)
