"""`mmhandoff dynamo encode` and `mmhandoff dynamo generate`."""

import asyncio
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from mmhandoff.cli.options import credentials
from mmhandoff.cli.terminal import needing
from mmhandoff.client import AsyncClient
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS

_SUFFIX = "DYN_NAMESPACE_WORKER_SUFFIX"
_NAMESPACE = f"The Dynamo namespace. If not given, it follows DYN_NAMESPACE and {_SUFFIX}."


def _option(name: str, meaning: str, **more: Any) -> Any:
    """A flag that Dynamo's own workers have keeps their variable."""
    prefix = "" if name.startswith("dyn_") else "MMHANDOFF_"
    return typer.Option(help=meaning, envvar=prefix + name.upper(), **more)


def _or_dynamos(context: typer.Context, namespace: str) -> str:
    source = context.get_parameter_source("namespace")
    if source and source.name != "DEFAULT":
        return namespace
    parts = os.environ.get("DYN_NAMESPACE") or namespace, os.environ.get(_SUFFIX)
    return "-".join(filter(None, parts))


@dataclass(frozen=True)
class Worker:
    model_name: Annotated[
        str | None, _option("model_name", "The name that callers ask for, if not the sidecar's.")
    ] = None
    namespace: Annotated[str, _option("namespace", _NAMESPACE, callback=_or_dynamos)] = "dynamo"
    host: Annotated[str, _option("host", "The IP address on which Dynamo reaches this worker.")] = (
        "127.0.0.1"
    )
    tls_ca: Annotated[Path | None, _option("tls_ca", "The CA of the sidecar's certificate.")] = None
    tls_cert: Annotated[
        Path | None, _option("tls_cert", "A PEM certificate to show the sidecar.")
    ] = None
    tls_key: Annotated[Path | None, _option("tls_key", "The certificate's PEM key.")] = None
    token_file: Annotated[
        Path | None, _option("token_file", "Show the sidecar its first token.")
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
        list[str], _option("encoder", "An encoder's address or DNS name. Repeatable.")
    ] = ["127.0.0.1:50051"],  # noqa: B006
    worker: Worker,
) -> None:
    """Serve Dynamo's encoder hop from an encoder service."""
    worker.serve("encode", encoder=encoder)


def generate(
    *,
    prefill: Annotated[
        list[str], _option("prefill", "A prefill service's address or DNS name. Repeatable.")
    ] = ["127.0.0.1:50052"],  # noqa: B006
    dyn_tool_call_parser: Annotated[
        str | None, _option("dyn_tool_call_parser", "Dynamo's parser of the model's tool calls.")
    ] = None,
    dyn_reasoning_parser: Annotated[
        str | None, _option("dyn_reasoning_parser", "Dynamo's parser of the model's reasoning.")
    ] = None,
    worker: Worker,
) -> None:
    """Answer Dynamo's chat requests from a prefill service."""
    worker.serve("generate", dyn_tool_call_parser, dyn_reasoning_parser, prefill=prefill)
