"""The SDK for the encoder and prefill services. Start with `Client` or `AsyncClient`.

It imports no torch. Its exceptions, and the `Handoff` itself, are in `mmhandoff.core`.

The names here are the public ones. Submodules are not.
"""

from mmhandoff.client.answer import Answer, AsyncStream, Delta, Usage
from mmhandoff.client.async_client import AsyncClient
from mmhandoff.client.blocking import Client, Encoded, Stream
from mmhandoff.client.encoders import AsyncEncoded
from mmhandoff.client.media import Frames
from mmhandoff.client.saved import load, save
from mmhandoff.rpc.credentials import Tls

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncEncoded",
    "AsyncStream",
    "Client",
    "Delta",
    "Encoded",
    "Frames",
    "Stream",
    "Tls",
    "Usage",
    "load",
    "save",
]
