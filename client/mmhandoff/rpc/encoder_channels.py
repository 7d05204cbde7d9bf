"""Channels to the encoders that `--allow-encoder` lists. Any other address is refused."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network

import grpc

from mmhandoff.core.errors import InvalidRequestError, NotAllowedError
from mmhandoff.rpc.address import is_local, join_address, named_host, socket_path, split_address
from mmhandoff.rpc.channels import open_channel, shared_options
from mmhandoff.rpc.credentials import Tls
from mmhandoff.rpc.names import Name, until

_MAX_CHANNELS = 256  # one that is dropped closes once its calls have ended
_SWEEP_SECONDS = 3.0
_PATIENCE_SECONDS = 5.0  # how long a request waits for DNS, or for a TLS handshake

_State = grpc.ChannelConnectivity


@dataclass(frozen=True)
class _Way:
    """One way to dial an address: as the IP itself, or under a DNS name as the `authority`."""

    target: str
    authority: str | None = None


@dataclass
class _Dialled:
    is_listed: bool  # allowed by an entry itself, not through DNS, so it never expires
    channels: dict[_Way, grpc.aio.Channel] = field(default_factory=dict)  # the first is used


class EncoderChannels:
    """The encoders that a reader may fetch from, since a handoff can name any address.

    With no entries in `allowed`, loopback and Unix sockets are allowed. An entry that is a name
    also allows the addresses of its records. No other name is ever looked up.
    """

    def __init__(self, allowed: Collection[str], tls: Tls | None, keepalive_seconds: float) -> None:
        shared_options(keepalive_seconds)  # a wrong value is found now, not by the first request
        self._tls, self._keepalive_seconds = tls, keepalive_seconds
        self._entries = [_matcher(entry) for entry in allowed] or [is_local]
        self._names: dict[Name, set[int | None]] = {}  # with their ports, where None is any
        by_host: dict[str, Name] = {}
        for host, port in filter(None, map(_name_in, allowed)):
            self._names.setdefault(by_host.setdefault(host, Name(host)), set()).add(port)
        self._dialled: dict[str, _Dialled] = {}  # the least recently used first
        self._swept_at = 0.0

    def follow(self) -> None:
        """Start looking the names up, so that even a pod that leaves before a request is known."""
        for name in self._names:
            name.follow()

    def __call__(self, address: str) -> grpc.aio.Channel:
        return next(iter(self._dial(address).channels.values()))

    async def admit(self, address: str) -> None:
        """Raise unless `address` is allowed. Call it before asking for its channel."""
        if names := self._names_for(address):
            self.follow()
            self._sweep()
            ways = self._ways(address)
            is_reached = ways and await self._is_reached(address)
            if not is_reached and not any(way.authority for way in ways):
                await self._look_for(address, names)
        self._dial(address)

    async def _look_for(self, address: str, names: list[Name]) -> None:
        """Ask DNS again for an address that no name is known to have. It may be a new pod."""

        def is_found() -> bool:
            return any(way.authority for way in self._ways(address))

        def is_settled() -> bool:
            return is_found() or all(name.records.asked_at >= now for name in names)

        now = time.monotonic()
        for name in names:
            name.refresh()
        await until(is_settled, _PATIENCE_SECONDS)
        if is_found():
            await self._is_reached(address)

    async def _is_reached(self, address: str) -> bool:
        """Under TLS, find which way connects. A certificate may be for the name, or for the IP."""
        if not self._tls:
            return True
        dialled = self._dial(address)

        def is_ready() -> bool:
            for way, channel in dialled.channels.items():
                if channel.get_state() == _State.READY:
                    dialled.channels = {way: channel}
                    return True
            return False

        def is_decided() -> bool:
            states = {each.get_state(try_to_connect=True) for each in dialled.channels.values()}
            return is_ready() or states == {_State.TRANSIENT_FAILURE}

        if not is_ready():
            ways = self._ways(address) or list(dialled.channels)
            dialled.channels = {way: dialled.channels.get(way) or self._open(way) for way in ways}
            await until(is_decided, _PATIENCE_SECONDS)
        return is_ready()

    def _dial(self, address: str) -> _Dialled:
        dialled = self._dialled.pop(address, None)
        if not (dialled and dialled.is_listed):
            if not (ways := self._ways(address)):
                raise self._refusal(address)
            if not dialled or dialled.channels.keys().isdisjoint(ways):
                dialled = _Dialled(self._is_listed(address), {ways[0]: self._open(ways[0])})
        self._dialled[address] = dialled
        if len(self._dialled) > _MAX_CHANNELS:
            del self._dialled[next(iter(self._dialled))]
        return dialled

    def _open(self, way: _Way) -> grpc.aio.Channel:
        # A certificate that is meant for callers should not rule out a plain local encoder.
        is_plain = self._tls and not self._tls.ca and socket_path(way.target)
        tls = None if is_plain else self._tls
        return open_channel(way.target, tls, self._keepalive_seconds, way.authority)

    def _ways(self, address: str) -> list[_Way]:
        """The ways to dial `address`, best first. Empty if it is not allowed."""
        named = []
        for name in self._names_for(address):
            (host, port), records = split_address(address), name.records
            if records.is_recent(ip := ip_address(host)):
                plain = join_address(str(ip), port)
                target = records.services(port).get(plain, plain)
                named.append(_Way(target, join_address(name.host, port)))
        if self._is_listed(address):
            return [_Way(address), *named]
        return named and [*named, _Way(address)]

    def _names_for(self, address: str) -> list[Name]:
        """The listed names that would allow `address`, if it were among their records."""
        with suppress(ValueError):
            if self._names and not named_host(address):
                _, port = split_address(address)
                return [name for name, ports in self._names.items() if ports & {port, None}]
        return []

    def _is_listed(self, address: str) -> bool:
        for allows in self._entries:
            with suppress(ValueError):  # an address of another kind than the entry
                if allows(address):
                    return True
        return False

    def _sweep(self) -> None:
        """Drop the channels of pods that have left DNS, which would go on trying to connect."""
        if time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            self._dialled = {
                address: dialled
                for address, dialled in self._dialled.items()
                if dialled.is_listed or self._ways(address)
            }

    def _refusal(self, address: str) -> NotAllowedError:
        message = f"the handoff's rows are at {address!r}, which --allow-encoder does not list"
        if any(name.records.problem for name in self._names_for(address)):
            message += "; a name that it lists could not be resolved"
        return NotAllowedError("lease.encoder_not_allowed", message)


def _name_in(entry: str) -> tuple[str, int | None] | None:
    """The DNS name and port of an entry, if it has a name. The port is None if any will do."""
    if named := named_host(f"{entry.lower()}:0"):
        return named[0], None
    return named_host(entry.lower())


def _matcher(entry: str) -> Callable[[str], bool]:
    """An entry is a host, a host and port, a network such as 10.4.0.0/16, or unix:PATH."""
    if path := socket_path(entry):
        return lambda address: socket_path(address) == path
    with suppress(ValueError):
        network = ip_network(entry.strip("[]"))
        return lambda address: ip_address(split_address(address)[0]) in network
    with suppress(ValueError):
        host_and_port = split_address(entry.lower())
        return lambda address: split_address(address.lower()) == host_and_port
    with suppress(ValueError):
        host, _ = split_address(f"{entry.lower()}:0")
        return lambda address: split_address(address.lower())[0] == host
    message = f"--allow-encoder {entry!r} is not HOST, HOST:PORT, a network or unix:PATH"
    raise InvalidRequestError("setting.invalid", message)
