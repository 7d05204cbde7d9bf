"""Several services of one kind, and the first of them that answers."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

from mmhandoff.client.connections import Connections
from mmhandoff.core.errors import (
    InvalidRequestError,
    LeaseLostError,
    MMHandoffError,
    OverloadedError,
    UnavailableError,
)

_log = logging.getLogger("mmhandoff.client")

_DOWN_SECONDS = 5.0

# Another service may be tried after these. If all fail, the kind that comes first here is raised:
# an overload has a hint, and a lease is lost only if every encoder says so.
_PASSING = (OverloadedError, UnavailableError, LeaseLostError)


class Peer:
    kind: ClassVar[str]

    def __init__(self, address: str, connections: Connections) -> None:
        self.address = address
        self._connections = connections
        self._down_until = 0.0

    @property
    def is_down(self) -> bool:
        """It failed a moment ago, so it is tried last, and not waited for."""
        return time.monotonic() < self._down_until

    def mark_down(self) -> None:
        self._down_until = time.monotonic() + _DOWN_SECONDS


P = TypeVar("P", bound=Peer)
T = TypeVar("T")


class Peers(Generic[P]):
    """The services at a client's addresses. `argument` is how its caller gave them."""

    def __init__(
        self,
        kind: type[P],
        addresses: str | Sequence[str] | None,
        argument: str,
        connections: Connections,
    ) -> None:
        self._argument = argument
        self._peers = [kind(each, connections) for each in listed(addresses, argument)]

    async def current(self) -> list[P]:
        """At least one."""
        if not self._peers:
            raise no_address(self._argument)
        return self._peers


def listed(addresses: str | Sequence[str] | None, argument: str) -> list[str]:
    given = addresses or ()
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(address, str) for address in found):
        message = f"{argument} is {addresses!r:.80}, not an address or a list of addresses"
        raise InvalidRequestError("argument.invalid", message)
    return [address for address in dict.fromkeys(found) if address]


def no_address(argument: str) -> InvalidRequestError:
    message = f"this call needs a client that was given {argument}=ADDRESS"
    return InvalidRequestError("argument.invalid", message)


async def first_to_answer(
    peers: Sequence[P],
    call: Callable[[P], Awaitable[T]],
    is_final: Callable[[MMHandoffError], bool] = lambda _: False,
) -> T:
    """There must be a peer. After an error that `is_final`, no other is tried."""
    failures: list[MMHandoffError] = []
    for peer in sorted(peers, key=lambda peer: peer.is_down):
        try:
            return await call(peer)
        except _PASSING as error:
            if is_final(error):
                raise
            failures.append(error)
            if isinstance(error, UnavailableError):
                peer.mark_down()
            if len(failures) < len(peers) and not isinstance(error, LeaseLostError):
                _log.warning(
                    "trying another %s after %s at %s", peer.kind, error.rule, peer.address
                )
    raise min(failures, key=lambda error: _PASSING.index(type(error)))
