"""A stand-in for `socket.getaddrinfo`, and pods on loopback for it to name."""

import gc
import socket
import threading
import time
import weakref
from contextlib import AsyncExitStack, contextmanager
from ipaddress import ip_address
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import trustme

from mmhandoff.rpc import names
from tests.support.services import eventually, free_address

NAME, OTHER = "encoders.test", "other.test"
A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.4"


class Resolver:
    """It knows only `records`, so no query leaves this process."""

    def __init__(self):
        self.records = {}  # by name: its addresses, or the number of an error
        self.asked = []
        self.gates = {}  # by name: a lookup waits for the event
        self._numeric = socket.getaddrinfo

    def __call__(self, host, port, *rest, **options):
        try:
            found = [str(ip_address(host))]
        except ValueError:
            host.encode("idna")  # as the real one does
            self.asked.append(host)
            if gate := self.gates.get(host):
                gate.wait()
            found = self.records.get(host, socket.EAI_NONAME)
        if isinstance(found, int):
            raise socket.gaierror(found, f"error {found}")
        return [each for ip in found for each in self._numeric(ip, port, *rest, **options)]

    def freeze(self, host):
        return self.gates.setdefault(host, threading.Event())

    async def change(self, host, records):
        """Returns once a follower, of which there must be just one, has taken the change in."""
        self.records[host] = records
        before = self.asked.count(host)
        await eventually(lambda: self.asked.count(host) >= before + 2)


def followers():
    return [each for each in threading.enumerate() if each.name.startswith("resolve ")]


@contextmanager
def resolving():
    """Names are followed quickly, and only for as long as the stand-in is in place."""
    resolver, made, init = Resolver(), [], names.Name.__init__

    def record(name, host):
        init(name, host)
        made.append(weakref.ref(name))

    with (
        mock.patch("socket.getaddrinfo", resolver),
        mock.patch.multiple(names, _REFRESH_SECONDS=0.02, _PAUSE_SECONDS=0.005),
        mock.patch.object(names.Name, "__init__", record),
    ):
        try:
            yield resolver
        finally:
            for name in filter(None, (each() for each in made)):
                name.stop()
            for gate in resolver.gates.values():
                gate.set()
            while followers():
                time.sleep(0.005)


class Pods(AsyncExitStack):
    """Services on one port of 127.0.0.x, as a Kubernetes service's are."""

    def __init__(self):
        super().__init__()
        self.port = free_address().rpartition(":")[2]
        self._stacks = {}

    def at(self, host):
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    async def start(self, serve, backend, *hosts, **settings):
        for host in hosts:
            stack = self._stacks[host] = await self.enter_async_context(AsyncExitStack())
            await stack.enter_async_context(serve(backend, listen=self.at(host), **settings))

    async def stop(self, host):
        await self._stacks.pop(host).aclose()


def connections_to(address):
    gc.collect()  # a call that has ended keeps its connection, in a cycle
    remotes = (each.raddr for each in psutil.Process().net_connections() if each.raddr)
    return [f"{each.ip.removeprefix('::ffff:')}:{each.port}" for each in remotes].count(address)


def certificates(folder, *subjects):
    """One CA's file, and a service's settings for each subject."""
    authority, settings = trustme.CA(), {}
    authority.cert_pem.write_to_path(ca := folder / "ca")
    for subject in subjects:
        authority.issue_cert(subject).private_key_and_cert_chain_pem.write_to_path(folder / subject)
        settings[subject] = dict.fromkeys(("tls_cert", "tls_key"), folder / subject)
    return SimpleNamespace(ca=ca, of=settings)


@pytest.fixture
def dns():
    with resolving() as resolver:
        yield resolver


@pytest.fixture
async def pods(dns):
    async with Pods() as started:
        yield started


@pytest.fixture
def only_when_asked(dns, monkeypatch):
    monkeypatch.setattr(names, "_REFRESH_SECONDS", 3600)


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(names, "_GRACE_SECONDS", 0)


FIXTURES = dns, pods, only_when_asked, no_grace
