"""DNS names that are followed as their records change, and the services that they stand for."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv6Address, ip_address

from mmhandoff.rpc.address import join_address

IP = IPv4Address | IPv6Address

_log = logging.getLogger("mmhandoff.rpc")

_REFRESH_SECONDS = 3.0
_PAUSE_SECONDS = 0.2  # between lookups of one name, however many are asked for
# A pod leaves DNS as it begins to drain, and a lease that it has just granted lasts this long.
_GRACE_SECONDS = 60.0

_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", None))
_LOCALHOST = ip_address("127.0.0.1"), ip_address("::1")  # RFC 6761: no resolver is asked


@dataclass(frozen=True)
class Records:
    """What DNS has said of a name. It is replaced whole, so that any thread can read it."""

    present: tuple[IP, ...] = ()  # in order, IPv4 first
    left_at: Mapping[IP, float] = field(default_factory=dict)
    asked_at: float = -math.inf  # when the latest finished lookup began
    problem: str = "no answer yet"  # why that lookup failed, or empty

    def is_recent(self, ip: IP) -> bool:
        """Whether the address is present, or left so recently that it may still be draining."""
        left_at = self.left_at.get(ip, -math.inf)
        return ip in self.present or time.monotonic() - left_at < _GRACE_SECONDS

    def services(self, port: int) -> dict[str, str]:
        """Each service's address, and the target by which gRPC dials it.

        DNS does not say which IPv6 record is the same host as which IPv4 one, so only one family
        counts. With a single host there is no doubt, and it may listen on either.
        """
        counted = [ip for ip in self.present if ip.version == self.present[0].version]
        addresses = [join_address(str(ip), port) for ip in counted]
        if len(addresses) == 1:
            return {addresses[0]: target_of(self.present, port)}
        return dict(zip(addresses, addresses, strict=True))


def target_of(ips: Sequence[IP], port: int) -> str:
    """A target for which gRPC uses the first IP that connects. A list must be of one family."""
    if len(ips) == 1:
        return join_address(str(ips[0]), port)
    hosts = (f"::ffff:{ip}" if ip.version == 4 else str(ip) for ip in ips)
    return "ipv6:" + ",".join(join_address(host, port) for host in hosts)


class Name:
    """A DNS name whose `records` are kept current by a thread.

    The thread is its own, because a lookup cannot be cancelled and an event loop waits for its pool
    when it closes. The thread ends with `stop`, or once nothing refers to the name.
    """

    def __init__(self, host: str) -> None:
        self.host = host
        self._is_followed = host.lower() != "localhost"
        self.records = Records() if self._is_followed else Records(_LOCALHOST, {}, math.inf, "")
        # The event that wakes the thread, by process id, since a fork drops the thread.
        self._wanted: dict[int, threading.Event] = {}

    def follow(self) -> None:
        if self._is_followed and (pid := os.getpid()) not in self._wanted:
            wanted = threading.Event()
            if self._wanted.setdefault(pid, wanted) is wanted:
                arguments = weakref.ref(self), wanted
                threading.Thread(
                    None, _follow, f"resolve {self.host}", arguments, daemon=True
                ).start()

    def refresh(self) -> None:
        """Have a lookup begin soon."""
        self.follow()
        if wanted := self._wanted.get(os.getpid()):
            wanted.set()

    def stop(self) -> None:
        self._is_followed = False
        self.refresh()

    def _look_up(self) -> None:
        old, asked_at = self.records, time.monotonic()
        present, problem = _resolve(self.host)
        if present is None:
            new = replace(old, asked_at=asked_at, problem=problem)
        else:
            left_at = {ip: at for ip, at in old.left_at.items() if old.is_recent(ip)}
            left_at |= dict.fromkeys(old.present, time.monotonic())
            left_at = {ip: at for ip, at in left_at.items() if ip not in present}
            new = Records(present, left_at, asked_at, problem)
        if problem and problem != old.problem:
            kept = "; its last answer stays in use" if new.present else ""
            _log.warning("cannot resolve %s (%s)%s", self.host, problem, kept)
        self.records = new


def _follow(reference: weakref.ref[Name], wanted: threading.Event) -> None:
    while True:
        wanted.clear()
        if not (name := reference()) or not name._is_followed:
            return
        name._look_up()
        del name
        time.sleep(_PAUSE_SECONDS)
        wanted.wait(_REFRESH_SECONDS)


def _resolve(host: str) -> tuple[tuple[IP, ...] | None, str]:
    """The records, or None if the resolver could not say, and what went wrong."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:  # a label is empty or too long
        return (), "it is not a valid name"
    except OSError as error:
        is_answer = isinstance(error, socket.gaierror) and error.errno in _NO_SUCH_NAME
        return () if is_answer else None, error.strerror or str(error)
    ips = {ip_address(place[0]) for *_, place in found}
    return tuple(sorted(ips, key=lambda ip: (ip.version, ip))), ""


async def until(condition: Callable[[], object], timeout: float | None = None) -> None:
    """Wait until `condition()` is true or the time is up.

    It polls, which works on any loop and after a fork, and leaves no waiter to clean up.
    """
    give_up, pause = time.monotonic() + (math.inf if timeout is None else timeout), 0.001
    while not condition() and (left := give_up - time.monotonic()) > 0:
        await asyncio.sleep(min(pause, left))
        pause = min(1.5 * pause, 0.02)
