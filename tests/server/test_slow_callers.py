"""Callers that stop reading, or never write, are timed out. Those that are only slow are not."""

import asyncio

import grpc
import pytest

from mmhandoff.adapters.interface import Step
from mmhandoff.core import DeadlineExceededError, wire
from mmhandoff.rpc.status import typed_errors
from mmhandoff.server import handler
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc, prefill_pb2, prefill_pb2_grpc
from tests.support.refusals import refused
from tests.support.services import eventually, free_address, until_metric, until_nothing_is_held
from tests.support.synthetic import recipe, request

SMALL = recipe(4)
# A few hundred tokens fill it.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096)]


@pytest.fixture
def ended(rig):
    """The engine's answers that have been closed, by their `max_tokens`."""
    generate, closed = rig.engine.generate, []

    async def noting(checked, rows, sampling):
        try:
            async for step in generate(checked, rows, sampling):
                yield Step(step.token_id, 0.0, False, 0)
        finally:
            closed.append(sampling.max_tokens)

    rig.engine.generate = noting
    return closed


def plain(address):
    return grpc.aio.insecure_channel(address, SMALL_WINDOW)


def endless(channel, handoff, n=1):
    sampling = prefill_pb2.Sampling(max_tokens=1_000_000, n=n)
    asked = prefill_pb2.GenerateRequest(handoff=wire.to_proto(handoff), sampling=sampling)
    return prefill_pb2_grpc.PrefillServiceStub(channel).Generate(asked)


@pytest.mark.parametrize("n", [1, 2])
async def test_a_caller_that_never_reads_loses_its_slot_and_learns_why(rig, ended, monkeypatch, n):
    monkeypatch.setattr(handler, "_UNREAD_SECONDS", 0.2)
    page = free_address()
    async with (
        rig.here(prefill={"max_requests": n, "metrics_listen": page}) as client,
        plain(client.addresses["prefill"]) as channel,
    ):
        async with await client.encode(request(SMALL)) as handoff:
            call = endless(channel, handoff, n)
            await until_metric(page, "refusals_total:rpc.reader_stalled", lambda count: count == 1)
        assert ended == [1_000_000] * n
        await until_nothing_is_held(client)
        monkeypatch.undo()
        await rig.answers(client, SMALL)
        with refused("rpc.reader_stalled", "0.2 s", kind=DeadlineExceededError), typed_errors(""):
            async for _ in call:
                pass


async def test_the_sdk_reads_on_while_its_caller_pauses(rig, ended):
    async with rig.here() as client:
        stream = client.chat(request(SMALL, max_tokens=200))
        await anext(stream)
        await until_nothing_is_held(client)
        await eventually(lambda: stream._deltas.qsize() == 200)  # the other tokens, and the end
        assert len([delta async for delta in stream]) == 199


async def test_a_fetch_may_wait_unread_for_longer_than_an_answer_may(rig, ended, monkeypatch):
    monkeypatch.setattr(handler, "_UNREAD_SECONDS", 0.2)
    async with (
        rig.here() as client,
        plain(client.addresses["encoder"]) as encoder,
        plain(client.addresses["prefill"]) as prefill,
        await client.encode(request(recipe(4096))) as large,
        await client.encode(request(SMALL)) as small,
    ):
        asked = encoder_pb2.FetchRequest(lease_id=large.leases[0].id, row_stop=4096)
        fetch = encoder_pb2_grpc.EncoderServiceStub(encoder).Fetch(asked)
        assert (await fetch.read()).HasField("held")
        for count in (1, 2):  # two answers begin and are timed out, one after the other
            answer = endless(prefill, small)
            await eventually(lambda count=count: len(ended) == count)
            answer.cancel()
        num_rows = 0
        while response := await fetch.read():
            num_rows += response.block.row_count
        assert num_rows == 4096


@pytest.mark.parametrize(
    ("service", "method"),
    [("encoder", "Encode"), ("encoder", "Fetch"), ("prefill", "Generate"), ("prefill", "Check")],
)
async def test_a_call_that_sends_nothing_is_ended(rig, monkeypatch, service, method):
    monkeypatch.setattr(handler, "_UNSENT_SECONDS", 0.05)
    async with rig.here() as client, plain(client.addresses[service]) as channel:
        call = channel.stream_stream(f"/mmhandoff.v1.{service.title()}Service/{method}")()
        with refused("request.upload_stalled", kind=DeadlineExceededError), typed_errors(""):
            await call.read()


async def test_a_call_that_ends_with_no_request_is_refused(rig, monkeypatch):
    monkeypatch.setattr(handler, "_CANCEL_SECONDS", 0)
    async with rig.here() as client, plain(client.addresses["prefill"]) as channel:
        with refused("wire.malformed", "no CheckRequest"), typed_errors(""):
            await channel.stream_unary("/mmhandoff.v1.PrefillService/Check")(iter(()))


async def test_a_call_that_is_cancelled_before_its_request_is_no_refusal(rig):
    page = free_address()
    async with (
        rig.here(prefill={"metrics_listen": page}) as client,
        plain(client.addresses["prefill"]) as channel,
    ):
        call = channel.stream_stream("/mmhandoff.v1.PrefillService/Generate")()
        await call.wait_for_connection()
        await prefill_pb2_grpc.PrefillServiceStub(channel).Info(
            prefill_pb2.PrefillServiceInfoRequest()
        )
        call.cancel()
        await until_metric(page, "calls_total:CANCELLED:Generate", lambda count: count == 1)


@pytest.mark.parametrize("num_sent", [0, 1, 2])
async def test_an_upload_that_is_cancelled_is_no_refusal(rig, num_sent):
    page, video = free_address(), {"video": {"upload_bytes": 5}}
    messages = [{"chat": {"messages": [{"role": "user", "parts": [video]}]}}, {"data": b"abc"}]
    async with (
        rig.here(metrics_listen=page) as client,
        plain(client.addresses["encoder"]) as channel,
    ):
        encoder = encoder_pb2_grpc.EncoderServiceStub(channel)
        for count in range(1, 51):
            call = encoder.Encode()
            await call.wait_for_connection()
            for message in messages[:num_sent]:
                await call.write(encoder_pb2.EncodeRequest(**message))
                await call.initial_metadata()
            await encoder.Info(encoder_pb2.EncoderServiceInfoRequest())
            call.cancel()
            await until_metric(page, "calls_total:CANCELLED:Encode", lambda n, c=count: n == c)
        await until_nothing_is_held(client)


async def test_a_slow_engine_is_not_taken_for_a_slow_caller(rig, monkeypatch):
    monkeypatch.setattr(handler, "_UNREAD_SECONDS", 0.2)
    async with rig.here() as client:
        # The loop runs timers in order, so any that the service has set comes before this one.
        rig.engine.after_token = rig.engine.after_window = lambda: asyncio.sleep(0.3)
        answer = await client.chat(request(SMALL, max_tokens=2)).result()
    assert answer.token_ids == rig.expected(SMALL)[:2]
