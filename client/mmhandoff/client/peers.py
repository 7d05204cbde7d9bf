"""The services of one kind behind a client's addresses, and failover between them."""

from __future__ import annotations

import logging
import math
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from ipaddress import ip_address
from typing import ClassVar, Generic, TypeVar

from mmhandoff.client.connections import Connections, Deadline
from mmhandoff.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    LeaseLostError,
    MMHandoffError,
    OverloadedError,
    UnavailableError,
)
from mmhandoff.rpc.address import join_address, named_host, split_address
from mmhandoff.rpc.names import Name, Records, target_of, until

_log = logging.getLogger("mmhandoff.client")

_DOWN_SECONDS = 5.0
_STRAGGLER_SECONDS = 1.0  # for a name's first answer, when there are other services to call

_UUID = "media.uuid_unknown"
# The error classes and rules after which another service is tried. If all fail, the error that
# comes first here is raised: an overload says when to retry, media can be sent again to the
# encoders that are up, and a lease is lost only if every encoder says so.
_TRY_ANOTHER = (
    OverloadedError,
    _UUID,
    UnavailableError,
    LeaseLostError,
    "version.feature_unsupported",
)


class Peer:
    """One service, as a client sees it."""

    kind: ClassVar[str]

    def __init__(self, address: str, connections: Connections) -> None:
        self.address = address
        self._connections = connections
        self._down_until = 0.0
        self._name: Name | None = None  # the DNS name under which it was found

    @property
    def is_down(self) -> bool:
        """Whether it failed a moment ago. If so, it is tried last, and not waited for."""
        return time.monotonic() < self._down_until

    def mark_down(self) -> None:
        self._down_until = time.monotonic() + _DOWN_SECONDS
        if self._name:
            self._name.refresh()


P = TypeVar("P", bound=Peer)
T = TypeVar("T")


class Peers(Generic[P]):
    """The services at a client's addresses. `argument` names the client's argument, for errors."""

    def __init__(
        self,
        kind: type[P],
        addresses: str | Sequence[str] | None,
        argument: str,
        connections: Connections,
    ) -> None:
        self._kind, self._argument, self._connections = kind, argument, connections
        self._fixed: list[P] = []
        self._names: dict[str, tuple[Name, int]] = {}  # by name:port
        for address in _listed(addresses, argument):
            if not (named := named_host(address)):
                self._fixed.append(kind(address, connections))
            else:
                name, port = connections.name(named[0]), named[1]
                self._names[join_address(name.host, port)] = name, port
        self._current = self._fixed
        self._records: list[Records] = []  # what `_current` was made from
        self._recent: list[P] = []  # keeps draining peers in `_found`
        # By name:port and address. A peer that has left DNS stays while a lease or a call has it.
        self._found = weakref.WeakValueDictionary[tuple[str, str], P]()
        self._first_asked = math.inf

    def __bool__(self) -> bool:
        return bool(self._fixed or self._names)

    def require_address(self) -> None:
        if not self:
            message = f"this call needs a client that was given {self._argument}=ADDRESS"
            raise InvalidRequestError("argument.invalid", message)

    async def current(self, deadline: Deadline | None = None) -> list[P]:
        """The services to call: one or more. It waits for DNS at first, or if none is known."""
        self.require_address()
        if self._names and not await self._find(deadline or Deadline(None)):
            problems = (f"{at} ({name.records.problem})" for at, (name, _) in self._names.items())
            message = f"cannot resolve the {self._kind.kind} at {' or '.join(problems)}"
            raise UnavailableError("rpc.unavailable", message)
        return self._current

    async def holders(self, named: Collection[str], deadline: Deadline | None = None) -> list[P]:
        """The services that may hold leases naming these addresses, draining ones included."""

        def known() -> list[P]:
            found = [
                peer
                for (authority, address), peer in list(self._found.items())
                if address in named or (authority in named and peer in self._current)
            ]
            return [peer for peer in self._fixed if peer.address in named] + found

        self._update()
        if not known():
            await self.current(deadline)
        return known() or self._current

    async def _find(self, deadline: Deadline) -> list[P]:
        self._connections.require_usable()
        now, names = time.monotonic(), [name for name, _ in self._names.values()]
        self._first_asked = min(self._first_asked, now)
        for name in names:
            name.follow()
        if not self._update():
            for name in names:
                name.refresh()

            def is_known() -> bool:
                self._connections.require_usable()
                return bool(self._update()) or all(name.records.asked_at >= now for name in names)

            await until(is_known, deadline.left)
            if not is_known():
                message = f"the resolver did not answer in time for {' or '.join(self._names)}"
                raise DeadlineExceededError("rpc.deadline_exceeded", message)
        # Wait briefly for the other names, so that a first request is routed as later ones are.
        brief = self._first_asked + _STRAGGLER_SECONDS - time.monotonic()
        await until(
            lambda: all(name.records.asked_at > -math.inf for name in names),
            min(brief, (deadline.left or math.inf) / 4),
        )
        return self._update()

    def _update(self) -> list[P]:
        """Rebuild the list of services if any name's records have changed."""
        records = [name.records for name, _ in self._names.values()]
        if records == self._records:
            return self._current
        ports = [port for _, port in self._names.values()]
        places = [(each.present, port) for each, port in zip(records, ports, strict=True)]
        num_names = Counter(places)
        peers = {peer.address: peer for peer in self._fixed}
        for authority, each, place in zip(self._names, records, places, strict=True):
            services = each.services(place[1])
            if services and num_names[place] > 1:  # a proxy, which tells its services apart by name
                services = {authority: target_of(*place)}
            for address, target in services.items():
                if address not in peers:
                    peers[address] = self._peer(authority, address, target)
        self._recent = [peer for peer in list(self._found.values()) if _is_recent(peer)]
        self._current, self._records = list(peers.values()), records
        return self._current

    def _peer(self, authority: str, address: str, target: str) -> P:
        if not (peer := self._found.get((authority, address))):
            peer = self._kind(address, self._connections.branch(authority))
            peer._name, self._found[authority, address] = self._names[authority][0], peer
        peer._connections.retarget(target)
        return peer


def _is_recent(peer: Peer) -> bool:
    if not peer._name or named_host(peer.address):
        return False
    return peer._name.records.is_recent(ip_address(split_address(peer.address)[0]))


def _listed(addresses: str | Sequence[str] | None, argument: str) -> list[str]:
    given = addresses or ()
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(address, str) for address in found):
        message = f"{argument} is {addresses!r:.80}, not an address or a list of addresses"
        raise InvalidRequestError("argument.invalid", message)
    return [address for address in dict.fromkeys(found) if address]


async def first_to_answer(
    peers: Sequence[P],
    call: Callable[[P], Awaitable[T]],
    is_final: Callable[[MMHandoffError], bool] = lambda _: False,
) -> T:
    """Make `call` on each peer until one succeeds, or an error `is_final`. `peers` is not empty."""
    failures: list[MMHandoffError] = []
    for peer in sorted(peers, key=lambda peer: peer.is_down):
        try:
            return await call(peer)
        except MMHandoffError as error:
            if _kind_of(error) not in _TRY_ANOTHER or is_final(error):
                raise
            failures.append(error)
            if isinstance(error, UnavailableError):
                peer.mark_down()
            if len(failures) < len(peers) and _kind_of(error) not in (LeaseLostError, _UUID):
                _log.warning(
                    "trying another %s after %s at %s", peer.kind, error.rule, peer.address
                )
    raise min(failures, key=lambda error: _TRY_ANOTHER.index(_kind_of(error)))


def _kind_of(error: MMHandoffError) -> object:
    return error.rule if error.rule in _TRY_ANOTHER else type(error)
