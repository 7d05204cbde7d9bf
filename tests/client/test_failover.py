"""Several encoders, and services that are killed, frozen or restarted under a request."""

import asyncio
import signal
from contextlib import AsyncExitStack, ExitStack

import pytest

from mmhandoff.adapters.interface import Backend
from mmhandoff.client import AsyncClient
from mmhandoff.client.encoders import EncoderPeer
from mmhandoff.core import LeaseLostError, Limits, OverloadedError, UnavailableError
from tests.support import synthetic
from tests.support.refusals import refused
from tests.support.services import (
    encoder_here,
    eventually,
    free_address,
    held_bytes,
    prefill_here,
    until_metric,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=4)


@pytest.fixture
async def fleet(rig):
    """Three encoders' back ends by address, each with room for one request."""
    async with AsyncExitStack() as stack:
        backends = {}
        for _ in range(3):
            backend = synthetic.Encoder(Backend(name="", folder=rig.folder, limits=Limits()))
            service = encoder_here(backend, shm_dir=rig.folder, max_requests=1)
            backends[await stack.enter_async_context(service)] = backend
        yield backends


async def home_of(client, *parts):
    async with await client.encode(request(*parts)) as handoff:
        return handoff.leases[0].address


async def test_all_clients_send_the_same_media_to_the_same_encoder(fleet):
    videos, addresses = [recipe(4, seed=seed) for seed in range(10, 70)], list(fleet)
    async with (
        AsyncClient(encoder=addresses) as one,
        AsyncClient(encoder=addresses[::-1]) as another,
        AsyncClient(encoder=addresses[:2]) as fewer,
    ):
        homes = [await home_of(one, video) for video in videos]
        assert set(homes) == set(addresses)
        for video, home in zip(videos, homes, strict=True):
            assert await home_of(another, "other words", video) == home
            assert sum(len(backend.prepared) for backend in fleet.values()) == len(videos)
        for video, home in zip(videos, homes, strict=True):
            assert await home_of(one, recipe(1), video) == home  # the larger item decides
            assert await home_of(fewer, video) == home or home == addresses[2]


async def test_an_overloaded_encoder_is_passed_over_until_all_are(fleet):
    gates = [backend.gate(0, 0) for backend in fleet.values()]
    async with AsyncClient(encoder=[free_address(), *fleet]) as client:
        calls = [asyncio.create_task(home_of(client, VIDEO)) for _ in fleet]
        await eventually(lambda: all(backend.towered for backend in fleet.values()))
        with refused("overload.requests", kind=OverloadedError) as caught:
            await home_of(client, VIDEO)
        assert caught.value.retry_after > 0
        for gate in gates:
            gate.set()
        assert set(await asyncio.gather(*calls)) == set(fleet)


async def test_a_request_that_is_wrong_is_sent_once(fleet, rig):
    for backend in fleet.values():
        backend.spoil = lambda rows, _: rows[:-1]
    async with (
        prefill_here(rig.engine) as prefill,
        AsyncClient(encoder=list(fleet), prefill=prefill) as client,
    ):
        with refused("rows.count_mismatch"):
            await rig.answers(client, VIDEO)
    assert sum(len(backend.prepared) for backend in fleet.values()) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])  # as advertised, and by another name
async def test_a_relayed_handoff_finds_its_own_encoder(fleet, host):
    addresses = [address.replace("127.0.0.1", host) for address in fleet]
    async with AsyncClient(encoder=addresses[2]) as owner, AsyncClient(encoder=addresses) as client:
        handoff = (await owner.encode(request(VIDEO))).handoff
        assert await client.renew(handoff) == 60
        assert not (await client.fetch(handoff)).leases
        await client.release(handoff)
        await until_nothing_is_held(owner)
        with refused("lease.not_found", kind=LeaseLostError):
            await client.renew(handoff)


@pytest.mark.parametrize("losses", [1, 2])
async def test_a_lost_lease_is_encoded_again_once(rig, monkeypatch, losses):
    async with rig.here() as client:
        generate, handoffs = client._prefill.generate, []

        async def lose_the_lease(handoff, *rest):
            handoffs.append(handoff)
            if len(handoffs) <= losses:
                await client.release(handoff)
            return await generate(handoff, *rest)

        monkeypatch.setattr(client._prefill, "generate", lose_the_lease)
        with refused("lease.not_found") if losses == 2 else ExitStack():
            await rig.answers(client, VIDEO)
        assert len(handoffs) == 2
        await until_nothing_is_held(client)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_an_encoder_lost_in_mid_transfer_gives_way_to_another(rig, how):
    gate, page = rig.folder / "gate", free_address()
    video = recipe(256, steps=4, wait_for=str(gate))
    with rig.process("encoder") as first, rig.process("encoder") as second:
        encoders = {each.address: each for each in (first, second)}
        async with (
            prefill_here(rig.engine, metrics_listen=page) as prefill,
            AsyncClient(encoder=list(encoders), prefill=prefill) as client,
        ):
            async with await client.encode(request(video), early=True) as handoff:
                home = handoff.leases[0].address
                answering = asyncio.create_task(rig.answers(client, video))
                await until_metric(page, "queue_depth:requests", bool)
            encoders[home].process.send_signal(how)
            async with AsyncClient(encoder=[each for each in encoders if each != home]) as other:
                await eventually(lambda: held_bytes(other))
            gate.touch()
            assert (await answering).handoff.leases[0].address != home
            encoders[home].process.kill()
            for seed in range(8):
                await rig.answers(client, recipe(4, seed=seed))


async def test_a_restart_of_either_service_between_encode_and_generate(rig):
    addresses = {"encoder": free_address(), "prefill": free_address()}
    with ExitStack() as stack:

        def start(kind):
            service = stack.enter_context(rig.process(kind, f"--listen={addresses[kind]}"))
            assert service.address == addresses[kind]
            return service.process

        encoder, prefill = start("encoder"), start("prefill")
        async with AsyncClient(**addresses) as client:
            await rig.answers(client, VIDEO)
            handoff = (await client.encode(request(VIDEO))).handoff
            prefill.kill(), prefill.wait(), start("prefill")
            answer = await client.generate(handoff, request()).result()
            assert answer.token_ids == rig.expected(VIDEO)

            encoder.kill(), encoder.wait(), start("encoder")
            await client.encode(request(recipe(256, steps=4, seed=1)))  # other rows, in its slot
            with refused("lease.not_found", "encode again", kind=LeaseLostError):
                await client.generate(handoff, request()).result()
            await rig.answers(client, VIDEO)


async def test_a_new_client_does_not_inherit_anothers_failed_connection(rig):
    address = f"unix:{rig.folder}/encoder"
    async with AsyncClient(encoder=address) as early:
        with refused("rpc.unavailable"):
            await early.encoder_info()
        await asyncio.sleep(1)  # its pause between attempts grows meanwhile
        async with encoder_here(rig.encoder, listen=address), AsyncClient(encoder=address) as new:
            assert (await new.encoder_info()).held_bytes == 0


@pytest.mark.parametrize("rule", ["rpc.unavailable", "fetch.encoder_lost"])
async def test_nothing_is_tried_again_once_a_token_has_been_streamed(rig, rule):
    rig.engine.arguments, streamed = {"fail_with": rule}, []
    async with rig.here() as client:
        with refused(rule, kind=UnavailableError):
            async for delta in client.chat(request(VIDEO)):
                streamed += delta.token_ids
    assert tuple(streamed) == rig.expected(VIDEO)[:1]


async def test_prefill_is_tried_again_if_it_was_lost_before_any_token(rig):
    faults = [UnavailableError("service.draining", "as the test asked")]

    async def fail_once():
        if faults:
            raise faults.pop()

    rig.engine.after_window = fail_once
    async with rig.here() as client:
        await rig.answers(client, VIDEO)
    assert not faults


async def test_a_release_that_hangs_does_not_outlast_the_timeout(rig, monkeypatch):
    async def for_ever(*_):
        await asyncio.Event().wait()

    rig.engine.after_window = for_ever
    monkeypatch.setattr(EncoderPeer, "release", for_ever)
    async with rig.here() as client:
        with refused("rpc.deadline_exceeded"):
            await asyncio.wait_for(client.chat(request(VIDEO), timeout=2).result(), 60)
