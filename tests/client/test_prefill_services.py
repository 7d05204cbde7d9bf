"""A client of several prefill services."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from mmhandoff.adapters.interface import Backend
from mmhandoff.client import AsyncClient, Client
from mmhandoff.core import Limits, OverloadedError, UnavailableError
from tests.support import synthetic
from tests.support.refusals import refused
from tests.support.services import (
    encoder_here,
    eventually,
    free_address,
    prefill_here,
    until_metric,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

VIDEO = recipe(16)  # one window


@pytest.fixture
async def encoder(rig):
    async with encoder_here(rig.encoder, shm_dir=rig.folder) as address:
        yield address


@pytest.fixture
async def engines(rig):
    """Two services' engines by address, each with room for one request."""
    async with AsyncExitStack() as stack:
        found, backend = {}, Backend(name="", folder=rig.folder, limits=Limits(), chunk_tokens=64)
        for engine in (synthetic.Engine(backend), synthetic.Engine(backend)):
            service = prefill_here(engine, shm_dir=rig.folder, max_requests=1)
            found[await stack.enter_async_context(service)] = engine
        yield found


def served(engines):
    return sorted(engine.num_windows for engine in engines.values())


async def test_requests_take_turns_whatever_is_asked_between_them(rig, encoder, engines):
    def ask(client):
        for _ in range(6):
            client.prefill_info()
            assert client.chat(request(VIDEO)).result().token_ids == rig.expected(VIDEO)

    with Client(encoder=encoder, prefill=list(engines)) as client:
        await asyncio.to_thread(ask, client)
    assert served(engines) == [3, 3]


async def test_clients_that_ask_once_do_not_all_ask_the_first(rig, encoder, engines):
    for _ in range(40):
        async with AsyncClient(encoder=encoder, prefill=list(engines)) as client:
            await rig.answers(client, VIDEO)
    assert min(served(engines)) > 0


async def test_a_busy_service_is_spared_and_a_full_one_is_passed_over(
    rig, encoder, engines, caplog
):
    async def occupy(client):
        before = sum(served(engines))
        task = asyncio.create_task(rig.answers(client, VIDEO))
        await eventually(lambda: sum(served(engines)) > before)
        return task

    gate = asyncio.Event()
    async with (
        AsyncClient(encoder=encoder, prefill=list(engines)) as client,
        AsyncClient(encoder=encoder, prefill=list(engines)) as another,
    ):
        for engine in engines.values():
            engine.after_window = gate.wait
        first = await occupy(client)
        [idle] = [engine for engine in engines.values() if not engine.num_windows]
        del idle.after_window
        for each in (client, another):
            assert "trying another prefill service" not in caplog.text
            for _ in range(3):
                await rig.answers(each, VIDEO)
        assert "trying another prefill service after overload.requests" in caplog.text

        idle.after_window = gate.wait
        second = await occupy(client)
        with refused("overload.requests", kind=OverloadedError):
            await rig.answers(client, VIDEO)
        gate.set()
        await asyncio.gather(first, second)


async def test_every_call_passes_over_a_service_that_is_not_there(rig, encoder, engines):
    addresses = [free_address(), next(iter(engines))]
    async with AsyncClient(encoder=encoder) as owner, await owner.encode(request(VIDEO)) as handoff:
        for call in (
            lambda client: client.prefill_info(),
            lambda client: client.check(handoff),
            lambda client: rig.answers(client, VIDEO),
        ):
            async with AsyncClient(encoder=encoder, prefill=addresses) as client:
                await call(client), await call(client)
    async with AsyncClient(encoder=encoder, prefill=[free_address(), free_address()]) as client:
        with refused("rpc.unavailable", kind=UnavailableError):
            await rig.answers(client, VIDEO)
        await until_nothing_is_held(client)


async def test_a_service_killed_before_its_first_token_gives_way(rig, encoder, engines):
    gate, page, (other, _) = rig.encoder.gate(0, 0), free_address(), engines
    with rig.process("prefill", f"--metrics-listen={page}") as doomed:
        async with AsyncClient(encoder=encoder, prefill=[doomed.address, other]) as client:
            (await client._prefill.peers.current())[1].mark_down()  # so that it is tried second
            answering = asyncio.create_task(rig.answers(client, VIDEO))
            await until_metric(page, "queue_depth:requests", bool)
            doomed.process.kill()
            gate.set()
            await answering
    assert served(engines) == [0, 1]


async def test_no_other_service_is_tried_once_a_token_has_been_streamed(rig, encoder, engines):
    for engine in engines.values():
        engine.arguments = {"fail_with": "rpc.unavailable"}
    async with AsyncClient(encoder=encoder, prefill=list(engines)) as client:
        with refused("rpc.unavailable"):
            await rig.answers(client, VIDEO)
    assert served(engines) == [0, 1]


async def test_an_encoders_failure_is_not_held_against_prefill(rig, engines, caplog):
    async with encoder_here(rig.encoder) as ended, AsyncClient(encoder=ended) as owner:
        handoff = (await owner.encode(request(VIDEO))).handoff
    async with AsyncClient(prefill=list(engines)) as client:
        with refused("fetch.encoder_lost"):
            await client.generate(handoff).result()
    assert "trying another" not in caplog.text


async def test_a_service_that_lacks_a_feature_gives_way(rig, encoder, engines):
    backend = Backend(name="", folder=rig.folder, limits=Limits(), chunk_tokens=64)
    newer, body = synthetic.Engine(backend), request(VIDEO, min_p=0.1)
    newer.sampling_features = ("min_p",)
    async with (
        prefill_here(newer) as address,
        AsyncClient(encoder=encoder, prefill=[*engines, address]) as client,
    ):
        for _ in range(3):
            assert (await client.chat(body).result()).token_ids == rig.expected(VIDEO)
        assert (served(engines), newer.num_windows) == ([0, 0], 3)
        assert not any(peer.is_down for peer in await client._prefill.peers.current())
    for others, rule in [([], "version.feature_unsupported"), ([address], "rpc.unavailable")]:
        async with AsyncClient(encoder=encoder, prefill=[*engines, *others]) as client:
            with refused(rule):
                await client.chat(body).result()


@pytest.mark.parametrize("argument", ["encoder", "prefill"])
@pytest.mark.parametrize("wrong", [50052, ["127.0.0.1:1", None], b"127.0.0.1:1"])
def test_what_is_not_an_address_is_refused(argument, wrong):
    with refused("argument.invalid", argument):
        Client(**{argument: wrong})
