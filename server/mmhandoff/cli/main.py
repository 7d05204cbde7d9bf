"""The entry point. Whatever a user can get wrong ends here, as one line."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable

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
    serve,
)
from mmhandoff.cli.flags import command
from mmhandoff.cli.terminal import show_error
from mmhandoff.core.errors import MMHandoffError

app = typer.Typer(
    help="A checked handoff between a vision encoder and a prefill worker.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(command(run.run))
app.command("serve")(command(gateway.serve, own_help=gateway.OWN_HELP))
app.command("encoder")(command(serve.encoder, without=serve.EXTENSION_LIMITS))
app.command("prefill")(command(serve.prefill, without=serve.MEDIA_LIMITS))
app.command("encode")(command(encode.encode))
app.command("inspect")(inspect.inspect)
app.command("diff")(diff.diff)
app.command("check")(command(check.check))
app.command("conformance")(conformance.conformance)

workers = typer.Typer(
    help="Workers that put the services behind NVIDIA Dynamo.", no_args_is_help=True
)
workers.command("encode")(command(dynamo.encode))
workers.command("generate")(command(dynamo.generate))
app.add_typer(workers, name="dynamo")
app.add_typer(engine_servers.vllm, name="vllm")
app.add_typer(engine_servers.sglang, name="sglang")


def main(on_error: Callable[[MMHandoffError], None] = show_error) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer can hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="mmhandoff")
    except MMHandoffError as error:
        on_error(error)
        sys.exit(1)
