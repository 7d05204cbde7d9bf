"""Typer's commands and groups, with our help, our hints for typos, and a check of the variables.

Older Typers use Click's classes and newer ones private copies, so those are annotated as `Any`.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from mmhandoff.cli.help_page import help_page
from mmhandoff.cli.variables import unknown_variables
from mmhandoff.core.spelling import did_you_mean

# The context's object in a service whose parent has already warned of the same variables.
ALREADY_WARNED = object()


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write(help_page(ctx, formatter.width))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            with _hinting_at_flags(ctx):
                return super().parse_args(ctx, args)
        finally:  # also before "Missing option", of which a misspelt variable may be the cause
            if not ctx.resilient_parsing and ctx.obj is not ALREADY_WARNED:
                for message in unknown_variables(ctx.find_root().command):
                    _warn(ctx, message)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write(help_page(ctx, formatter.width))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:  # `no_args_is_help` prints to standard error
            typer.echo(ctx.get_help())
            raise typer.Exit(2)
        with _hinting_at_flags(ctx):
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}{did_you_mean(args[0], self.commands)}")
        return super().resolve_command(ctx, args)


def group(summary: str, *examples: str) -> typer.Typer:
    help = "\n  ".join([f"{summary}\n\nExamples:", *examples])
    return typer.Typer(cls=Group, help=help)


@contextmanager
def _hinting_at_flags(context: Any) -> Iterator[None]:
    """The parser's own hint offers any flag that looks alike, as --tls-ca for --tls-crl."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "NoSuchOption":  # Typer does not export the class
            raise
        name = vars(error)["option_name"]
        parameters = context.command.get_params(context)
        flags = [flag for each in parameters for flag in (*each.opts, *each.secondary_opts)]
        hint = did_you_mean(name, [flag for flag in flags if flag.startswith("--")])
        context.fail(f"No such option {name!r}{hint}")


def _warn(context: Any, message: str) -> None:
    """Logging has not started yet, but a JSON log must hold only JSON lines."""
    line = f"mmhandoff: warning: {message}"
    if context.params.get("log_format") == "json":
        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        record = {"time": time, "level": "warning", "service": context.info_name}
        line = json.dumps(record | {"message": message})
    print(line, file=sys.stderr)
