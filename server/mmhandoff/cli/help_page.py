"""The layout of `--help`. A flag has a line to itself, so no name is ever cut to fit a column.

A command's docstring is its help: a summary, more paragraphs, and a last one of examples.
"""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer

from mmhandoff.cli.setting_help import SECTIONS

# By the last word of a flag's name. Any other word stands for the value itself.
_VALUE_NAMES = {
    "bytes": "SIZE",
    "timeout": "SECONDS",
    "dir": "DIR",
    "args": "JSON",
    **dict.fromkeys(("listen", "advertise", "encoder", "prefill", "target"), "ADDRESS"),
    **dict.fromkeys(("image", "video", "audio"), "FILE"),
}
_GLUE = "\N{NO-BREAK SPACE}"
_SIZES = "A SIZE is a number of bytes, or has a unit: 4GiB, 512MiB, 1.5GB."


def help_page(context: typer.Context, width: int) -> str:
    command: Any = context.command
    *paragraphs, examples = inspect.cleandoc(command.help).split("\n\n")
    hints = get_type_hints(command.callback) if command.callback else {}
    if any(name.endswith("_bytes") for name in hints):
        paragraphs.append(_SIZES)
    sections = _sections(command.get_params(context))
    usage = ["Usage:", context.command_path, "[OPTIONS]"]
    usage += [each.metavar for each in sections.get("Arguments", ())]
    blocks = [_wrapped(paragraph, width, 2) for paragraph in paragraphs]
    for title, parameters in sections.items():
        entries = [_entry(context, each, hints.get(each.name), width) for each in parameters]
        blocks.append("\n".join([f"{title}:", *entries]))
    if children := getattr(command, "commands", None):
        usage.append("COMMAND ...")
        blocks.append("\n".join(["Commands:", *_summaries(children, width)]))
    return "\n\n".join([" ".join(usage), *blocks, examples])


def _sections(parameters: list[Any]) -> dict[str, list[Any]]:
    """A flag that would be alone under its heading goes with the general options."""
    sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", "Options", *SECTIONS)}
    panels = [getattr(each, "rich_help_panel", None) for each in parameters]
    for each, panel in zip(parameters, panels, strict=True):
        title = panel if panel and panels.count(panel) > 1 else "Options"
        is_argument = each.param_type_name == "argument"
        sections.setdefault("Arguments" if is_argument else title, []).append(each)
    return {title: section for title, section in sections.items() if section}


def _entry(context: typer.Context, parameter: Any, hint: Any, width: int) -> str:
    is_argument = parameter.param_type_name == "argument"
    name = parameter.metavar if is_argument else _synopsis(parameter, hint)
    lines = [f"  {name}"]
    if parameter.help:  # an old Typer on a new Click loses an argument's help
        lines.append(_wrapped(parameter.help, width, 6))
    if notes := "; ".join(_notes(context, parameter)):
        lines.append(_wrapped(f"[{notes}]".replace(": ", f":{_GLUE}"), width, 6))
    return "\n".join(lines)


def _summaries(commands: dict[str, Any], width: int) -> Iterator[str]:
    indent = max(map(len, commands)) + 4
    for name, command in commands.items():
        summary = _wrapped(command.help.split("\n\n")[0], width, indent)
        yield f"  {name}".ljust(indent) + summary.lstrip()


def _wrapped(text: str, width: int, indent: int) -> str:
    lines = textwrap.wrap(text, width - indent, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), " " * indent).replace(_GLUE, " ")


def _synopsis(option: Any, hint: Any) -> str:
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    if option.is_flag:
        return names
    word, types = option.name.split("_")[-1], {hint, *get_args(hint)}
    by_type = "FILE" if Path in types else "N" if int in types else word.upper()
    return f"{names} {_VALUE_NAMES.get(word, by_type)}"


def _notes(context: typer.Context, parameter: Any) -> Iterator[str]:
    # The choices are whatever the shell would complete, so the two cannot disagree.
    if choices := [each.value for each in parameter.shell_complete(context, "") if each.value]:
        yield f"choices: {', '.join(choices)}"
    default = parameter.default
    if parameter.required:
        yield "required"
    elif isinstance(shown := getattr(parameter, "show_default", None), str):
        yield f"default: {shown}"
    elif parameter.secondary_opts:
        yield f"default: {'on' if default else 'off'}"
    elif isinstance(default, list):
        yield f"default: {' '.join(default)}"
    elif default is not None and not getattr(parameter, "is_flag", False):
        yield f"default: {default:g}" if isinstance(default, float) else f"default: {default}"
    if parameter.multiple:
        yield "repeatable"
    if parameter.envvar:
        yield f"env: {parameter.envvar}"
