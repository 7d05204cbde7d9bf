"""`mmhandoff dynamo encode` and `mmhandoff dynamo generate`."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from mmhandoff.cli.options import credentials
from mmhandoff.cli.terminal import needing
from mmhandoff.client import AsyncClient


def _option(name: str, meaning: str) -> Any:
    return typer.Option(help=meaning, envvar=f"MMHANDOFF_{name.upper()}")


@dataclass(frozen=True)
class Worker:
    model_name: Annotated[
        str | None, _option("model_name", "The name that callers ask for, if not the sidecar's.")
    ] = None
    namespace: Annotated[str, _option("namespace", "The Dynamo namespace.")] = "dynamo"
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

    def serve(self, role: str, **address: Any) -> None:
        with needing("dynamo"):
            from mmhandoff.adapters.dynamo import host
        logging.basicConfig(format=f"{role} worker: %(message)s")
        logging.getLogger("mmhandoff").setLevel(logging.INFO)
        shown = credentials(self.tls_ca, self.tls_cert, self.tls_key, self.token_file)
        client = AsyncClient(**address, **shown, local_files=False)  # the requests are strangers'
        serve = host.serve_encode if role == "encode" else host.serve_generate
        asyncio.run(serve(client, host.Placement(self.model_name, self.namespace, self.host)))


def encode(
    *,
    encoder: Annotated[str, _option("encoder", "The encoder service.")] = "127.0.0.1:50051",
    worker: Worker,
) -> None:
    """Serve Dynamo's encoder hop from an encoder service."""
    worker.serve("encode", encoder=encoder)


def generate(
    *,
    prefill: Annotated[str, _option("prefill", "The prefill service.")] = "127.0.0.1:50052",
    worker: Worker,
) -> None:
    """Answer Dynamo's chat requests from a prefill service."""
    worker.serve("generate", prefill=prefill)
