"""Pings, where a peer forbids them or a link delays them."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from mmhandoff.client import AsyncClient, Client
from mmhandoff.core import UnavailableError
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.relay import relay
from tests.support.services import encoder_here, eventually
from tests.support.synthetic import recipe, request
from tests.tools.command import mmhandoff

MEGABIT = 125_000  # bytes a second


@asynccontextmanager
async def stock_server(arrivals, may_answer):
    """With none of gRPC's options set. It answers every call with ABORTED."""

    async def answer(_, context):
        arrivals.append(context)
        await may_answer.wait()
        await context.abort(grpc.StatusCode.ABORTED)

    calls = dict.fromkeys(("Info", "Encode", "Fetch"), grpc.unary_unary_rpc_method_handler(answer))
    handler = grpc.method_handlers_generic_handler("mmhandoff.v1.EncoderService", calls)
    server = grpc.aio.server(handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


async def test_a_stock_server_answers_those_who_ping_it_seldom_or_never(rig, tmp_path):
    arrivals, may_answer = [], asyncio.Event()
    async with (
        stock_server(arrivals, may_answer) as stock,
        rig.here(prefill={"keepalive_seconds": 0}) as ours,
        await ours.encode(request(recipe(4))) as handoff,
        AsyncClient(encoder=stock, keepalive_seconds=300) as seldom,
        AsyncClient(encoder=stock) as by_default,
    ):
        words = "encode", "x", "-o", tmp_path / "x", f"--encoder={stock}", "--keepalive-seconds=0"
        waiting = asyncio.gather(
            seldom.encoder_info(),
            asyncio.to_thread(Client(encoder=stock, keepalive_seconds=0).encoder_info),
            ours.generate(edit(handoff, "items.0.rows.source.address", stock)).result(),
            asyncio.to_thread(mmhandoff, *words),
            return_exceptions=True,
        )
        await eventually(lambda: len(arrivals) == 4)
        with refused("rpc.unavailable", "keepalive_seconds", kind=UnavailableError):
            await by_default.encoder_info()
        may_answer.set()
        *errors, command = await waiting
    assert [error.rule for error in errors] == ["rpc.aborted"] * 3
    assert "rpc.aborted" in command.words


async def test_an_upload_crosses_a_link_too_slow_for_pings_if_neither_end_sends_any(rig):
    video = recipe(4, padding="x" * 8 * MEGABIT)  # a ping, or its answer, waits behind all of it

    async def encode(at_client, at_encoder):
        async with (
            encoder_here(rig.encoder, shared_memory=False, **at_encoder) as encoder,
            relay(lambda: encoder, bytes_per_second=MEGABIT) as slow,
            AsyncClient(encoder=slow, **at_client) as client,
        ):
            return await client.encode(request(video))

    off = {"keepalive_seconds": 0}
    attempts = encode(off, off), encode({}, off), encode(off, {})
    encoded, *errors = await asyncio.gather(*attempts, return_exceptions=True)
    assert encoded.handoff.items[0].num_pads == 4
    assert [error.rule for error in errors] == ["rpc.unavailable"] * 2


@pytest.mark.parametrize("seconds", [-1, float("nan"), "5", None])
def test_a_wrong_value_is_refused_at_once(seconds):
    with refused("setting.invalid", "keepalive_seconds"):
        Client(keepalive_seconds=seconds)
