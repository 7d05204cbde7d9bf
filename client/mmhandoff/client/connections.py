"""What all of a client's calls share: its channels, and one deadline for each request."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from mmhandoff.core.errors import CallCancelledError, InvalidRequestError
from mmhandoff.rpc import fork
from mmhandoff.rpc.channels import open_channel, shared_options
from mmhandoff.rpc.credentials import Tls, valid_token
from mmhandoff.rpc.metadata import Metadata, outgoing
from mmhandoff.rpc.names import Name

_Stub = TypeVar("_Stub")

_FOR_EVER = 1e8  # seconds; gRPC treats a more distant deadline as already past


class Link:
    """A channel and its stubs, which cost too much to make for each call."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self._stubs: dict[object, Any] = {}

    def stub(self, make: Callable[[grpc.aio.Channel], _Stub]) -> _Stub:
        if make not in self._stubs:
            self._stubs[make] = make(self.channel)
        stub: _Stub = self._stubs[make]
        return stub


class Connections:
    """A client's credentials, its channels, and the DNS names that it follows."""

    def __init__(self, tls: Tls | None, token: str | None, keepalive_seconds: float) -> None:
        shared_options(keepalive_seconds)  # a wrong value is found now, not by the first call
        self.token = None if token is None else valid_token(token, "the token")
        self._tls = tls
        self._keepalive_seconds = keepalive_seconds
        self._is_closed = False
        # A channel belongs to one loop, and a client may outlive an `asyncio.run`.
        self._channels: dict[asyncio.AbstractEventLoop, dict[str, Link]] = {}
        self._names: dict[str, Name] = {}
        self._branches: weakref.WeakSet[Connections] = weakref.WeakSet()
        self._authority: str | None = None
        self._target: str | None = None

    def name(self, host: str) -> Name:
        """The one `Name` for this host, which is looked up until the client is closed."""
        return self._names.setdefault(host.lower(), Name(host.lower()))

    def branch(self, authority: str) -> Connections:
        """Separate connections for one service that was found under the DNS name `authority`.

        Their channels go when the branch is dropped. They are not shared by address, since a proxy
        may serve several names at one address.
        """
        self._branches.add(branch := Connections(self._tls, self.token, self._keepalive_seconds))
        branch._authority, branch._is_closed = authority, self._is_closed
        return branch

    def retarget(self, target: str) -> None:
        """Make a branch's new calls dial `target`. Calls under way finish where they are."""
        if target != self._target:
            self._target, self._channels = target, {}

    def require_usable(self) -> None:
        fork.require_grpc()
        if self._is_closed:
            raise InvalidRequestError("argument.invalid", "this client has been closed")

    def metadata(self) -> Metadata:
        return outgoing(self.token)

    @contextmanager
    def link(self, address: str) -> Iterator[Link]:
        self.require_usable()
        for ended in [loop for loop in self._channels if loop.is_closed()]:
            del self._channels[ended]
        channels = self._channels.setdefault(asyncio.get_running_loop(), {})
        if address not in channels:
            settings = self._tls, self._keepalive_seconds, self._authority
            channels[address] = Link(open_channel(self._target or address, *settings))
        try:
            yield channels[address]
        except (asyncio.CancelledError, grpc.aio.UsageError):
            if not self._is_closed:
                raise
            # gRPC reports it as a cancellation of the caller's task, which nobody cancelled.
            raise CallCancelledError("rpc.cancelled", "the client was closed") from None

    async def close(self) -> None:
        self._is_closed = True
        for name in self._names.values():
            name.stop()
        for branch in list(self._branches):
            await branch.close()
        for link in self._channels.pop(asyncio.get_running_loop(), {}).values():
            await fork.close(link.channel)


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None or timeout > _FOR_EVER else time.monotonic() + timeout

    @property
    def left(self) -> float | None:
        """Seconds, as a gRPC timeout: never 0, and None if there is no deadline."""
        return None if self._at is None else max(self._at - time.monotonic(), 1e-6)
