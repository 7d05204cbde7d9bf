"""The entry point. Whatever a user can get wrong ends here, as one line."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

# gRPC reads these when it is imported. Its own log lines would repeat errors that are reported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Engines fork to run other programs, as torch does to share memory, and gRPC's handlers for a fork
# can then abort. No command goes on using gRPC in a forked child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import typer

from mmhandoff.cli import (
    check,
    conformance,
    diff,
    dynamo,
    encode,
    engine_servers,
    gateway,
    inspect,
    run,
    services,
)
from mmhandoff.cli.flags import command
from mmhandoff.cli.parser import Command, Group
from mmhandoff.cli.terminal import show_error
from mmhandoff.core.errors import MMHandoffError

app = typer.Typer(
    cls=Group,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,  # a usage error stays one line, for logs and grep
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"mmhandoff {metadata.version('mmhandoff')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_show_version),
    ] = False,
) -> None:
    """A checked handoff between a vision encoder and a prefill worker.

    `mmhandoff COMMAND -h` lists the flags of a command.

    Examples:
      mmhandoff run --video clip.mp4 "What happens?"
      mmhandoff encoder --model Qwen/Qwen3-VL-8B-Instruct
      mmhandoff vllm serve Qwen/Qwen3-VL-8B-Instruct --encoder 127.0.0.1:50051
    """


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": command(run.run),
    "serve": command(gateway.serve, own_help=gateway.OWN_HELP, takes_config=True),
    "encoder": command(services.encoder, without=services.EXTENSION_LIMITS, takes_config=True),
    "prefill": command(services.prefill, without=services.MEDIA_LIMITS, takes_config=True),
    "encode": command(encode.encode),
    "inspect": inspect.inspect,
    "diff": diff.diff,
    "check": command(check.check),
    "conformance": conformance.conformance,
}
for _name, _function in _COMMANDS.items():
    app.command(_name, cls=Command)(_function)
app.add_typer(engine_servers.vllm, name="vllm")
app.add_typer(engine_servers.sglang, name="sglang")
app.add_typer(dynamo.workers, name="dynamo")


def main(on_error: Callable[[MMHandoffError], None] = show_error, obj: object = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer can hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="mmhandoff", obj=obj)
    except MMHandoffError as error:
        on_error(error)
        sys.exit(1)
