"""The blocking client: the async one, run on a loop in a background thread."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from mmhandoff.client.answer import Answer, AsyncStream, Delta
from mmhandoff.client.async_client import AsyncClient
from mmhandoff.client.encoders import AsyncEncoded
from mmhandoff.client.fields import Request
from mmhandoff.core.handoff import Handoff
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS
from mmhandoff.rpc.credentials import Tls

P = ParamSpec("P")
T = TypeVar("T")

# By process, since a fork drops the thread. There is no lock, which a fork could leave held.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        if _loops.setdefault(pid, loop := asyncio.new_event_loop()) is loop:
            threading.Thread(target=loop.run_forever, name="mmhandoff", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def _wait(work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the call must not carry on


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Client, P], T]:
    @functools.wraps(method)
    def call(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(method(self._client, *args, **kwargs))

    return call


class Stream:
    """A generation in progress. Iterate over it for `Delta`s, call `result()`, or do both.

    The call starts at the first read. It is cancelled by `cancel()` from any thread, by the end of
    a `with` block, and by dropping the stream.
    """

    def __init__(self, _stream: AsyncStream) -> None:
        self._stream = _stream

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Delta:
        try:
            return _wait(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def result(self) -> Answer:
        """Wait for the end, and return the whole answer, including any deltas already read."""
        return _wait(self._stream.result())

    def cancel(self) -> None:
        """Stop the work on both services, and release what it holds. Harmless after the end."""
        _wait(self._stream.cancel())

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Encoded:
    """What `Client.encode` returns: a `handoff`, whose rows the encoder holds for `lease_seconds`.

    `with` gives the handoff, renews its leases while the block runs, and then releases them.
    `timings` has the encoder's milliseconds for each stage.
    """

    def __init__(self, _encoded: AsyncEncoded) -> None:
        self.handoff = _encoded.handoff
        self.lease_seconds = _encoded.lease_seconds
        self.timings = _encoded.timings
        self._encoded = _encoded

    def __enter__(self) -> Handoff:
        return _wait(self._encoded.__aenter__())

    def __exit__(self, *_: object) -> None:
        _wait(self._encoded.__aexit__())


class Client:
    """Calls encoders, prefill services or both, and blocks. Threads can share one.

        with Client(encoder="127.0.0.1:50051", prefill="127.0.0.1:50052") as client:
            for delta in client.chat({"messages": [...]}):
                print(delta.text, end="")

    A `request` is an OpenAI chat body. A `timeout` is in seconds, and covers the whole call with
    its retries. A `request_id` appears in the services' logs. Every failure is an `MMHandoffError`.
    """

    def __init__(
        self,
        *,
        encoder: str | Sequence[str] | None = None,
        prefill: str | Sequence[str] | None = None,
        tls: Tls | None = None,
        token: str | None = None,
        local_files: bool = True,
        keepalive_seconds: float = KEEPALIVE_SECONDS,
    ) -> None:
        self._client = AsyncClient(
            encoder=encoder,
            prefill=prefill,
            tls=tls,
            token=token,
            local_files=local_files,
            keepalive_seconds=keepalive_seconds,
        )

    __init__.__doc__ = AsyncClient.__init__.__doc__

    def chat(
        self, request: Request, *, timeout: float | None = None, request_id: str | None = None
    ) -> Stream:
        """Encode the request's media and stream its answer. `AsyncClient.chat` has more."""
        return Stream(self._client.chat(request, timeout=timeout, request_id=request_id))

    def encode(
        self,
        request: Request,
        *,
        early: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Encoded:
        """Have an encoder lay out the prompt and hold its rows. Sampling fields are not used.

        With `early`, it returns as soon as the layout is known, while the vision tower still runs.
        """
        call = self._client.encode(request, early=early, timeout=timeout, request_id=request_id)
        return Encoded(_wait(call))

    def generate(
        self,
        handoff: Handoff,
        request: Request | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Stream:
        """Stream the answer to a handoff. Only the sampling fields of `request` are used."""
        return Stream(
            self._client.generate(handoff, request, timeout=timeout, request_id=request_id)
        )

    check = _blocking(AsyncClient.check)
    fetch = _blocking(AsyncClient.fetch)
    renew = _blocking(AsyncClient.renew)
    release = _blocking(AsyncClient.release)
    encoder_info = _blocking(AsyncClient.encoder_info)
    prefill_info = _blocking(AsyncClient.prefill_info)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
