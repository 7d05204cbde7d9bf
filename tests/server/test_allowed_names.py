"""`--allow-encoder` with a DNS name. The services and sockets are real, and the resolver is not."""

import asyncio
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from mmhandoff.adapters.interface import Backend
from mmhandoff.client import AsyncClient, Tls
from mmhandoff.core import Limits, NotAllowedError, UnavailableError
from mmhandoff.rpc import names
from mmhandoff.rpc.encoder_channels import EncoderChannels
from tests.support import pieces, resolver
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.resolver import NAME, OTHER, A, B, C, certificates, connections_to
from tests.support.services import (
    encoder_here,
    eventually,
    prefill_here,
)
from tests.support.synthetic import recipe, request

VIDEO = recipe(16)
dns, pods, only_when_asked, no_grace = resolver.FIXTURES


async def test_a_new_pod_is_allowed_at_once_and_a_stranger_is_never_called(
    rig, dns, pods, only_when_asked
):
    await pods.start(encoder_here, rig.encoder, A, B)
    dns.records[NAME] = [A]
    async with prefill_here(rig.engine, allow_encoder=(pods.at(NAME),)) as prefill:
        async with AsyncClient(encoder=pods.at(A), prefill=prefill) as client:
            await rig.answers(client, VIDEO)
        async with AsyncClient(encoder=pods.at(B), prefill=prefill) as client:
            with refused("lease.encoder_not_allowed", pods.at(B), kind=NotAllowedError):
                await rig.answers(client, VIDEO)
            assert connections_to(pods.at(B)) == 1  # the client's own
            dns.records[NAME] = [A, B]
            await rig.answers(client, VIDEO)


@pytest.mark.parametrize("left", [[B], socket.EAI_NONAME])
async def test_a_pod_that_has_left_is_allowed_only_while_it_may_be_draining(
    rig, dns, pods, monkeypatch, left
):
    monkeypatch.setattr("mmhandoff.rpc.encoder_channels._SWEEP_SECONDS", 0)
    await pods.start(encoder_here, rig.encoder, A)
    dns.records[NAME] = [A]
    async with (
        prefill_here(rig.engine, allow_encoder=(NAME,)) as prefill,
        AsyncClient(prefill=prefill) as client,
    ):
        async with AsyncClient(encoder=pods.at(A)) as owner:
            handoff = (await owner.encode(request(VIDEO))).handoff
        await dns.change(NAME, [A])
        await dns.change(NAME, left)  # before this service's first request
        assert (await client.generate(handoff, request()).result()).token_ids == rig.expected(VIDEO)
        await eventually(lambda: connections_to(pods.at(A)) == 1)

        monkeypatch.setattr(names, "_GRACE_SECONDS", 0)
        with refused("lease.encoder_not_allowed"):  # a request for any other closes its channel
            await client.generate(edit(handoff, "items.0.rows.source.address", pods.at(C))).result()
        await eventually(lambda: not connections_to(pods.at(A)))
        with refused("lease.encoder_not_allowed"):
            await client.generate(handoff).result()


async def test_a_channel_that_is_open_is_no_leave_to_use_it(dns, no_grace):
    dns.records[NAME] = [A]
    channels = EncoderChannels([NAME], None, 0)
    await channels.admit(f"{A}:1")
    assert channels(f"{A}:1") is channels(f"{A}:1")
    await dns.change(NAME, socket.EAI_AGAIN)
    await channels.admit(f"{A}:1")
    with refused("lease.encoder_not_allowed", "could not be resolved"):
        await channels.admit(f"{B}:1")
    await dns.change(NAME, [B])
    with refused("lease.encoder_not_allowed"):
        channels(f"{A}:1")


@pytest.mark.parametrize(
    ("entry", "allowed", "others"),
    [
        (NAME.upper(), [f"{A}:1", f"{A}:2", "[::1]:1"], [f"{B}:1", f"{OTHER}:1", "unix:/a"]),
        (f"{NAME}:1", [f"{A}:1", "[0::1]:1"], [f"{A}:2", f"[::ffff:{A}]:1", f"dns:///{A}:1"]),
        (NAME, [], ["127.2:1", "0x7f000002:1", "127.0.0.02:1", f"ipv4:{A}:1,{B}:1", A, ""]),
        ("localhost:1", ["127.0.0.1:1", "[::1]:1"], [f"{A}:1", "127.0.0.1:2", "unix:/a"]),
    ],
)
async def test_a_name_allows_its_own_records_and_no_other_is_looked_up(dns, entry, allowed, others):
    dns.records |= {NAME: [A, "::1"], OTHER: [A]}
    channels = EncoderChannels([entry], None, 0)
    for address in allowed:
        await channels.admit(address)
    for address in others:
        with refused("lease.encoder_not_allowed"):
            await channels.admit(address)
    assert set(dns.asked) <= {NAME}


async def test_callers_cannot_cause_a_flood_of_lookups(dns, only_when_asked, monkeypatch):
    pause = threading.Event()  # it lasts until the test ends it
    monkeypatch.setattr(
        names, "time", SimpleNamespace(sleep=lambda _: pause.wait(60), monotonic=time.monotonic)
    )
    monkeypatch.setattr("mmhandoff.rpc.encoder_channels._PATIENCE_SECONDS", 0.02)
    dns.records[NAME] = [A]
    channels = EncoderChannels([NAME], None, 0)
    for last in range(20):
        with refused("lease.encoder_not_allowed"):
            await channels.admit(f"127.0.1.{last}:1")
    await eventually(lambda: dns.asked)
    assert dns.asked == [NAME]
    pause.set()
    await eventually(lambda: len(dns.asked) == 2)  # one, for all who asked meanwhile


async def test_a_frozen_resolver_holds_up_only_those_that_need_it(dns, monkeypatch):
    dns.records[OTHER] = [B]
    dns.freeze(NAME)
    channels = EncoderChannels([NAME, OTHER, C], None, 0)
    monkeypatch.setattr("mmhandoff.rpc.encoder_channels._PATIENCE_SECONDS", 3600)
    for host in (B, C):
        await asyncio.wait_for(channels.admit(f"{host}:1"), 30)
    monkeypatch.setattr("mmhandoff.rpc.encoder_channels._PATIENCE_SECONDS", 0.05)
    with refused("lease.encoder_not_allowed", "could not be resolved"):
        await channels.admit(f"{A}:1")


@pytest.mark.parametrize("also", [(), ("127.0.0.0/24",)])
async def test_an_encoders_certificate_may_be_for_the_name_or_for_its_ip(
    rig, dns, pods, tmp_path, only_when_asked, also
):
    issued, dns.records[NAME] = certificates(tmp_path, NAME, A, OTHER), [B]
    tls = Tls(ca=issued.ca)
    async with (
        prefill_here(rig.engine, allow_encoder=(NAME, *also), tls_ca=issued.ca) as prefill,
        AsyncClient(prefill=prefill) as client,
    ):
        await eventually(lambda: dns.asked)
        dns.records |= {NAME: [A], OTHER: [A]}
        for subject in (NAME, A, NAME, OTHER):  # each a new pod, at the same address
            await pods.start(encoder_here, rig.encoder, A, **issued.of[subject])
            async with AsyncClient(encoder=pods.at(subject), tls=tls) as owner:
                handoff = (await owner.encode(request(VIDEO))).handoff

            async def ask(handoff=handoff):
                try:
                    return (await client.generate(handoff, request()).result()).token_ids
                except UnavailableError as error:
                    return error.rule

            if subject == OTHER:
                assert await ask() == "fetch.encoder_lost"
            else:
                assert await asyncio.gather(ask(), ask(), ask()) == [rig.expected(VIDEO)] * 3
            await pods.stop(A)


async def test_the_pods_of_a_name_share_a_video_under_its_certificate(rig, dns, pods, tmp_path):
    issued, dns.records[NAME] = certificates(tmp_path, NAME, OTHER), [A, B]
    trust = {"allow_encoder": (pods.at(NAME),), "tls_ca": issued.ca}
    backend = Backend(name="", folder=rig.folder, limits=Limits())
    encoders = {host: pieces.Encoder(backend) for host in (A, B)}
    for host, encoder in encoders.items():
        await pods.start(encoder_here, encoder, host, **trust, **issued.of[NAME])
    await pods.start(prefill_here, rig.engine, C, **trust, **issued.of[OTHER])
    dns.records[OTHER] = [C]
    async with AsyncClient(
        encoder=pods.at(NAME), prefill=pods.at(OTHER), tls=Tls(ca=issued.ca)
    ) as client:
        await rig.answers(client, recipe(256, steps=8))
    assert [len(encoder.decoded) for encoder in encoders.values()] == [4, 4]
