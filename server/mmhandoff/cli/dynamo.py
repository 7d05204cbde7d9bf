"""`mmhandoff dynamo encode` and `mmhandoff dynamo generate`."""

import asyncio
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from mmhandoff.cli.flags import command
from mmhandoff.cli.options import credentials, with_variable
from mmhandoff.cli.parser import Command, group
from mmhandoff.cli.setting_help import HELP
from mmhandoff.cli.terminal import needing
from mmhandoff.client import AsyncClient
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS

_SUFFIX = "DYN_NAMESPACE_WORKER_SUFFIX"
_NAMESPACE = f"The Dynamo namespace. If not given, it follows DYN_NAMESPACE and {_SUFFIX}."


def _parser_of(what: str, variable: str) -> Any:
    """Dynamo's own workers have these flags, so each keeps Dynamo's variable."""
    return typer.Option(help=f"Dynamo's parser for the model's {what}.", envvar=variable)


def _or_dynamos(context: typer.Context, namespace: str) -> str:
    source = context.get_parameter_source("namespace")
    if source and source.name != "DEFAULT":
        return namespace
    parts = os.environ.get("DYN_NAMESPACE") or namespace, os.environ.get(_SUFFIX)
    return "-".join(filter(None, parts))


@dataclass(frozen=True)
class Worker:
    model_name: Annotated[str | None, with_variable("model_name", HELP["model_name"])] = None
    namespace: Annotated[str, with_variable("namespace", _NAMESPACE, callback=_or_dynamos)] = (
        "dynamo"
    )
    host: Annotated[
        str, with_variable("host", "The IP address on which Dynamo reaches this worker.")
    ] = "127.0.0.1"
    tls_ca: Annotated[
        Path | None, with_variable("tls_ca", "Call the service by TLS, and trust this CA.")
    ] = None
    tls_cert: Annotated[
        Path | None, with_variable("tls_cert", "A PEM certificate to show the service.")
    ] = None
    tls_key: Annotated[Path | None, with_variable("tls_key", HELP["tls_key"])] = None
    token_file: Annotated[
        Path | None, with_variable("token_file", "Send the service this file's first token.")
    ] = None
    keepalive_seconds: float = KEEPALIVE_SECONDS

    def serve(self, role: str, *parsers: str | None, **address: Any) -> None:
        with needing("dynamo"):
            from mmhandoff.adapters.dynamo import host
        logging.basicConfig(format=f"{role} worker: %(message)s")
        logging.getLogger("mmhandoff").setLevel(logging.INFO)
        shown = credentials(self.tls_ca, self.tls_cert, self.tls_key, self.token_file)
        client = AsyncClient(
            **address,
            **shown,
            keepalive_seconds=self.keepalive_seconds,
            local_files=False,  # the requests are strangers'
        )
        placement = host.Placement(self.model_name, self.namespace, self.host)
        if role == "encode":
            asyncio.run(host.serve_encode(client, placement))
        else:
            asyncio.run(host.serve_generate(client, placement, host.Parsers(*parsers)))


def encode(
    *,
    encoder: Annotated[
        list[str], with_variable("encoder", "An encoder service's address or DNS name.")
    ] = ["127.0.0.1:50051"],  # noqa: B006
    worker: Worker,
) -> None:
    """Serve Dynamo's encode requests from an encoder service.

    Examples:
      mmhandoff dynamo encode --encoder 127.0.0.1:50051
    """
    worker.serve("encode", encoder=encoder)


def generate(
    *,
    prefill: Annotated[
        list[str], with_variable("prefill", "A prefill service's address or DNS name.")
    ] = ["127.0.0.1:50052"],  # noqa: B006
    dyn_tool_call_parser: Annotated[
        str | None, _parser_of("tool calls", "DYN_TOOL_CALL_PARSER")
    ] = None,
    dyn_reasoning_parser: Annotated[
        str | None, _parser_of("reasoning", "DYN_REASONING_PARSER")
    ] = None,
    worker: Worker,
) -> None:
    """Answer Dynamo's chat requests from a prefill service.

    Examples:
      mmhandoff dynamo generate --prefill 127.0.0.1:50052
    """
    worker.serve("generate", dyn_tool_call_parser, dyn_reasoning_parser, prefill=prefill)


workers = group(
    "Run workers that put the services behind NVIDIA Dynamo.",
    "mmhandoff dynamo encode --encoder 127.0.0.1:50051",
    "mmhandoff dynamo generate --prefill 127.0.0.1:50052",
)
workers.command("encode", cls=Command)(command(encode))
workers.command("generate", cls=Command)(command(generate))
