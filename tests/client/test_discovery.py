"""Addresses that are DNS names. The services and sockets are real, and the resolver is not."""

import asyncio
import gc
import os
import socket
import subprocess
import sys

import pytest

from mmhandoff.client import AsyncClient, Client, Tls
from mmhandoff.client.connections import Connections
from mmhandoff.client.encoders import EncoderPeer
from mmhandoff.client.peers import Peers
from mmhandoff.core import DeadlineExceededError, UnavailableError
from mmhandoff.rpc import names
from mmhandoff.v1 import encoder_pb2
from tests.support import resolver
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.resolver import NAME, OTHER, A, B, C, certificates, connections_to, followers
from tests.support.services import (
    ROOT,
    encoder_here,
    eventually,
    free_address,
    prefill_here,
    until_metric,
)
from tests.support.synthetic import recipe, request

VIDEO = recipe(16)
dns, pods, only_when_asked, no_grace = resolver.FIXTURES


def peers_at(*addresses):
    return Peers(EncoderPeer, addresses, "encoder", Connections(None, None, 0))


async def addresses(peers):
    return [peer.address for peer in await peers.current()]


async def home_of(client, seed):
    async with await client.encode(request(recipe(4, seed=seed))) as handoff:
        return handoff.leases[0].address


async def homes(client):
    return [await home_of(client, seed) for seed in range(40)]


async def test_a_name_stands_for_its_pods_as_they_come_and_go(rig, dns, pods):
    await pods.start(encoder_here, rig.encoder, A, B, C)
    dns.records[NAME] = [B, A]
    async with (
        AsyncClient(encoder=pods.at(NAME.upper())) as named,
        AsyncClient(encoder=[pods.at(A), pods.at(B)]) as listed,
    ):
        before = await homes(named)
        assert set(before) == {pods.at(A), pods.at(B)}
        assert before == await homes(listed)
        await dns.change(NAME, [C, B])
        assert set(await homes(named)) == {pods.at(B), pods.at(C)}


async def test_a_peer_lasts_as_long_as_its_record_and_is_counted_once(dns):
    dns.records |= {NAME: [A, B, B], OTHER: [B]}
    peers = peers_at(f"{NAME}:1", f"{NAME.title()}:1", f"{OTHER}:1", f"{OTHER}:2", f"{C}:1")
    assert await addresses(peers) == [f"{C}:1", f"{A}:1", f"{B}:1", f"{B}:2"]
    (await peers.current())[1].mark_down()
    await dns.change(NAME, [C, A])
    assert [peer.address for peer in await peers.current() if peer.is_down] == [f"{A}:1"]
    assert await addresses(peers) == [f"{C}:1", f"{A}:1", f"{B}:1", f"{B}:2"]


async def test_what_is_not_a_name_is_left_to_grpc(rig, dns):
    given = ["10.0.0.1:1", "[::1]:1", "unix:/a", "unix:1", f"dns:///{NAME}:1", "ipv4:10.0.0.1:1"]
    assert await addresses(peers_at(*given)) == given
    async with encoder_here(rig.encoder) as at, AsyncClient(encoder=f"dns:///{at}") as client:
        assert await home_of(client, 0) == at
    assert dns.asked == followers() == []


async def test_a_failure_has_the_name_resolved_again(rig, dns, pods, only_when_asked):
    await pods.start(prefill_here, rig.engine, A, B)
    dns.records[NAME] = [A]
    async with (
        encoder_here(rig.encoder) as encoder,
        AsyncClient(encoder=encoder, prefill=pods.at(NAME)) as client,
    ):
        await rig.answers(client, VIDEO)
        await pods.stop(A)
        dns.records[NAME] = [B]
        with refused("rpc.unavailable", pods.at(A)):
            await client.prefill_info()

        async def has_moved():
            return await addresses(client._prefill.peers) == [pods.at(B)]

        await eventually(has_moved)
        await rig.answers(client, VIDEO)


async def test_prefill_services_under_a_name_take_turns(rig, dns, pods):
    pages = {A: free_address(), B: free_address()}
    for host, page in pages.items():
        await pods.start(prefill_here, rig.engine, host, metrics_listen=page)
    dns.records[NAME] = list(pages)

    def ask(client):
        for _ in range(6):
            assert client.chat(request(VIDEO)).result().token_ids == rig.expected(VIDEO)

    async with encoder_here(rig.encoder) as encoder:
        with Client(encoder=encoder, prefill=pods.at(NAME)) as client:
            await asyncio.to_thread(ask, client)
    for page in pages.values():
        await until_metric(page, "calls_total:OK:Generate", lambda count: count == 3)


@pytest.mark.parametrize("fault", ["failing", "frozen"])
async def test_the_last_answer_outlives_the_resolver(rig, dns, pods, caplog, fault):
    await pods.start(encoder_here, rig.encoder, A)
    dns.records[NAME] = [A]
    async with AsyncClient(encoder=pods.at(NAME)) as client:
        await client.encoder_info()
        if fault == "failing":
            await dns.change(NAME, socket.EAI_AGAIN)
            await dns.change(NAME, socket.EAI_AGAIN)
            assert caplog.text.count("its last answer stays in use") == 1
        else:
            dns.freeze(NAME)
            await asyncio.sleep(0.1)
        assert await home_of(client, 0) == pods.at(A)


async def test_a_resolver_that_never_answers_does_not_outlast_the_deadline(rig, dns):
    dns.freeze(NAME)
    async with (
        encoder_here(rig.encoder) as encoder,
        AsyncClient(encoder=encoder) as owner,
        await owner.encode(request(VIDEO)) as handoff,
        AsyncClient(encoder=f"{NAME}:1", prefill=f"{NAME}:2") as client,
    ):
        for call in (
            lambda: client.generate(handoff, timeout=0.05).result(),
            lambda: client.check(handoff, timeout=0.05),
            lambda: client.chat(request(VIDEO), timeout=0.05).result(),
            lambda: client.fetch(handoff, timeout=0.05),
            lambda: client.renew(handoff, timeout=0.05),
            lambda: client.release(handoff, timeout=0.05),
            lambda: client.encoder_info(timeout=0.05),
            lambda: client.prefill_info(timeout=0.05),
        ):
            with refused("rpc.deadline_exceeded", "resolver", NAME, kind=DeadlineExceededError):
                await call()
        waiting = asyncio.create_task(client.prefill_info())
        await asyncio.sleep(0.01)
    with refused("argument.invalid", "closed"):
        await waiting


@pytest.mark.parametrize("host", [NAME, "empty..label"])
async def test_a_name_with_no_records_is_named_and_works_once_it_has_one(
    rig, dns, pods, only_when_asked, host
):
    await pods.start(encoder_here, rig.encoder, A)
    async with AsyncClient(encoder=[pods.at(host), pods.at(OTHER)]) as client:
        with refused("rpc.unavailable", "cannot resolve the encoder", host, kind=UnavailableError):
            await client.encoder_info()
        dns.records[OTHER] = [A]
        assert await home_of(client, 0) == pods.at(A)


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_a_name_that_does_not_resolve_does_not_stop_the_others(
    rig, dns, pods, caplog, is_frozen
):
    await pods.start(encoder_here, rig.encoder, A, B)
    dns.records[OTHER] = [A]
    if is_frozen:
        dns.freeze(NAME)
    async with AsyncClient(encoder=[pods.at(NAME), pods.at(OTHER), pods.at(B)]) as client:
        assert set(await homes(client)) == {pods.at(A), pods.at(B)}
    assert caplog.text.count(f"cannot resolve {NAME}") == (not is_frozen)


async def test_a_pod_that_has_left_keeps_its_leases_and_then_loses_its_channel(
    rig, dns, pods, monkeypatch
):
    await pods.start(encoder_here, rig.encoder, A, B)
    dns.records[NAME] = [A]
    peers = peers_at(pods.at(NAME))
    async with AsyncClient(encoder=pods.at(A)) as owner:
        handoff = (await owner.encode(request(VIDEO))).handoff
    await (await peers.current())[0].info(None)
    await dns.change(NAME, [B])
    assert await addresses(peers) == [pods.at(B)]

    [holder] = await peers.holders({pods.at(A)})
    assert await holder.renew(handoff, None) == 60
    monkeypatch.setattr(names, "_GRACE_SECONDS", 0)
    await dns.change(NAME, [B])
    assert await peers.holders({pods.at(A)}) == [holder]  # which a lease would hold, as this does
    assert not (await holder.fetch(handoff, None)).leases
    await holder.release(encoder_pb2.ReleaseRequest(lease_ids=[handoff.leases[0].id]), None)
    assert (await holder.info(None)).held_bytes == 0

    await eventually(lambda: connections_to(pods.at(A)) == 1)
    del holder
    await eventually(lambda: not connections_to(pods.at(A)))
    assert [peer.address for peer in await peers.holders({pods.at(A)})] == [pods.at(B)]


async def test_a_block_releases_its_lease_on_a_pod_that_has_left(rig, dns, pods, no_grace):
    await pods.start(encoder_here, rig.encoder, A, B)
    dns.records[NAME] = [A]
    async with AsyncClient(encoder=pods.at(NAME)) as client, AsyncClient(encoder=pods.at(A)) as a:
        async with await client.encode(request(VIDEO)):
            await dns.change(NAME, [B])
            assert await home_of(client, 0) == pods.at(B)
            assert (await a.encoder_info()).held_bytes
        assert not (await a.encoder_info()).held_bytes


async def test_a_bare_handoff_still_finds_a_pod_that_has_left(rig, dns, pods):
    await pods.start(encoder_here, rig.encoder, A, B)
    dns.records[NAME] = [A]
    async with AsyncClient(encoder=pods.at(NAME)) as client, AsyncClient(encoder=pods.at(A)) as a:
        handoff = (await client.encode(request(VIDEO))).handoff
        await dns.change(NAME, [B])
        assert await client.renew(handoff) == 60
        assert not (await client.fetch(handoff)).leases
        await client.release(handoff)
        assert not (await a.encoder_info()).held_bytes


async def test_a_lease_that_gives_a_name_is_looked_for_only_under_that_name(dns):
    dns.records |= {NAME: [A], OTHER: [B]}
    peers = peers_at(f"{NAME}:1", f"{OTHER}:1", f"{C}:1")
    assert [peer.address for peer in await peers.holders({f"{OTHER}:1"})] == [f"{B}:1"]


@pytest.mark.parametrize("name", [NAME, "localhost"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_a_host_of_two_families_is_one_service_on_either(rig, dns, pods, caplog, name, host):
    await pods.start(encoder_here, rig.encoder, host)
    dns.records[NAME] = ["::1", "127.0.0.1"]
    [peer] = await peers_at(pods.at(name)).current()
    assert peer.address == pods.at("127.0.0.1")
    await peer.info(None)
    # As vLLM's workers do, which are given the address that its front end called.
    async with (
        AsyncClient(encoder=pods.at(name)) as client,
        await client.encode(request(VIDEO)) as handoff,
        prefill_here(rig.engine, allow_encoder=(pods.at(name),)) as prefill,
        AsyncClient(prefill=prefill) as reader,
    ):
        moved = edit(handoff, "items.0.rows.source.address", peer.address)
        assert (await reader.generate(moved, request()).result()).token_ids == rig.expected(VIDEO)
    assert "trying another" not in caplog.text
    assert "localhost" not in dns.asked


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (["fd00::2", B, "fd00::1", A], [f"{A}:1", f"{B}:1"]),
        (["FD00:0::2", "fd00::1"], ["[fd00::1]:1", "[fd00::2]:1"]),
    ],
)
async def test_many_hosts_are_counted_in_one_family(dns, records, expected):
    dns.records[NAME] = records
    assert await addresses(peers_at(f"{NAME}:1")) == expected


async def test_a_proxy_is_told_the_name_and_two_names_for_it_are_two_services(rig, dns):
    dns.records |= {NAME: ["127.0.0.1"], OTHER: ["127.0.0.1"], "prefill.test": ["127.0.0.1"]}
    sent = bytearray()

    async def listen(reader, writer):
        writer.write(bytes.fromhex("000000040000000000"))  # HTTP/2's SETTINGS
        while data := await reader.read(4096):
            sent.extend(data)
        writer.close()

    async with await asyncio.start_server(listen, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        one, two, three = (f"{host}:{port}" for host in dns.records)
        async with AsyncClient(encoder=[one, two], prefill=three) as client:
            peers = await client._encoders._peers.current()
            assert [peer.address for peer in peers] == [one, two]
            calls = asyncio.gather(client.prefill_info(), *(peer.info(None) for peer in peers))
            await eventually(lambda: all(each.encode() in sent for each in (one, two, three)))
            calls.cancel()
            await asyncio.wait([calls])


async def test_a_certificate_must_be_for_the_name_that_a_client_was_given(rig, dns, pods, tmp_path):
    issued = certificates(tmp_path, NAME)
    await pods.start(encoder_here, rig.encoder, A, B, **issued.of[NAME])
    dns.records |= {NAME: [A, B], OTHER: [A]}
    async with AsyncClient(encoder=pods.at(NAME), tls=Tls(ca=issued.ca)) as client:
        assert set(await homes(client)) == {pods.at(A), pods.at(B)}
    async with AsyncClient(encoder=pods.at(OTHER), tls=Tls(ca=issued.ca)) as client:
        with refused("rpc.unavailable"):
            await client.encoder_info()


async def test_one_client_serves_several_loops(rig, dns, pods):
    await pods.start(encoder_here, rig.encoder, A)
    dns.records[NAME] = [A]
    gate, client = dns.freeze(NAME), AsyncClient(encoder=pods.at(NAME))
    with pytest.raises(asyncio.TimeoutError):  # and this loop ends while the lookup goes on
        await asyncio.to_thread(asyncio.run, asyncio.wait_for(client.encoder_info(), 0.05))
    gate.set()
    async with client:
        assert await asyncio.to_thread(asyncio.run, home_of(client, 0)) == pods.at(A)
        assert await home_of(client, 0) == pods.at(A)
        assert len(followers()) == 1


async def test_a_name_is_followed_only_while_its_client_is_in_use(rig, dns, pods):
    await pods.start(encoder_here, rig.encoder, A)
    dns.records[NAME] = [A]
    async with AsyncClient(encoder=pods.at(NAME)) as client:
        assert not followers()
        await client.encoder_info()
        assert followers()
    await eventually(lambda: not followers() and not connections_to(pods.at(A)))
    with refused("argument.invalid", "closed"):
        await client.encoder_info()

    await AsyncClient(encoder=pods.at(NAME)).encoder_info()
    gc.collect()
    await eventually(lambda: not followers())


async def test_a_child_follows_a_name_that_its_parent_was_waiting_for(rig, pods):
    await pods.start(encoder_here, rig.encoder, A)
    code = f"""
import asyncio, contextlib, os, signal
from mmhandoff.client import AsyncClient
from tests.support.resolver import resolving

with resolving() as dns:
    dns.freeze("{NAME}")
    client = AsyncClient(encoder="{pods.at(NAME)}")
    with contextlib.suppress(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(client.encoder_info(), 0.1))
    if os.fork() == 0:
        signal.alarm(60)  # ends a hang
        dns.gates, dns.records = {{}}, {{"{NAME}": ["{A}"]}}
        print(asyncio.run(client.encoder_info()).held_bytes, flush=True)
        os._exit(0)
    os.wait()
"""
    options = {"cwd": ROOT, "env": os.environ, "capture_output": True, "text": True}
    done = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], **options)
    assert done.stdout == "0\n", done.stderr
