"""The SDK's calls, against real services."""

import asyncio
import gc
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from mmhandoff.client import AsyncClient, Client, load, save
from mmhandoff.core import (
    CallCancelledError,
    DeadlineExceededError,
    InvalidHandoffError,
    LimitExceededError,
    Limits,
    UnavailableError,
    check,
)
from mmhandoff.rpc.channels import open_channel
from tests.support import synthetic
from tests.support.chats import ask, image
from tests.support.layouts import Picture, edit, write
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import eventually, held_bytes, here, until_nothing_is_held

VIDEO = synthetic.recipe(256, steps=4)
ENDLESS = ask("What is", max_tokens=16_000)


@pytest.fixture
def client(qwen_services):
    with Client(**qwen_services) as client:
        yield client


def test_the_sdk_and_the_command_import_no_torch():
    code = "import sys, mmhandoff.client, mmhandoff.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in modules
    assert not {"torch", "transformers", "av", "PIL"} & set(modules)


def test_the_blocking_client_streams_what_it_returns(client, qwen, files):
    request = files.mixed(max_tokens=10)
    with client.chat(request) as stream:
        deltas = list(stream)
        answer = stream.result()
    assert len(deltas) == 10
    assert "".join(delta.text for delta in deltas) == answer.text
    assert sum((delta.token_ids for delta in deltas), ()) == answer.token_ids
    assert differences(answer, qwen.oracle.answer(request)) == []


def test_a_with_block_releases_its_lease_even_when_it_raises(client, files):
    with pytest.raises(KeyError), client.encode(files.mixed()) as handoff:
        assert client.encoder_info().held_bytes > 0
        assert client.renew(handoff) == 60
        client.check(handoff)
        raise KeyError
    assert client.encoder_info().held_bytes == 0
    client.check(handoff)  # a dry run asks no encoder
    with refused("lease.not_found"):
        client.generate(handoff).result()


def test_threads_share_a_client_and_any_of_them_can_cancel(client):
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: client.chat(ask("What is")).result(), range(4))
        assert len({answer.token_ids for answer in answers}) == 1
    stream = client.chat(ENDLESS)
    next(stream)
    threading.Thread(target=stream.cancel).start()
    with refused("rpc.cancelled", kind=CallCancelledError):
        stream.result()


def test_a_saved_handoff_replays_with_no_encoder(client, qwen, qwen_services, files, tmp_path):
    request = files.mixed(video_pruning_rate=0.5)
    with client.encode(request) as leased:
        with refused("argument.invalid", "fetch"):
            save(leased, tmp_path / "handoff")
        save(client.fetch(leased), tmp_path / "handoff")
    with Client(prefill=qwen_services["prefill"]) as alone:
        answer = alone.generate(load(tmp_path / "handoff"), request).result()
        with refused("argument.invalid", "encoder="):
            alone.encode(request)
    assert differences(answer, qwen.oracle.answer(request)) == []
    assert [path.name for path in tmp_path.iterdir()] == ["handoff"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_of_the_future"])
def test_a_file_keeps_a_handoff_whole_whether_or_not_it_is_valid(tmp_path, dtype):
    handoff = edit(write(Picture(), 1), "items.0.rows.dtype", dtype)
    handoff = edit(handoff, "items.0.rows.shape", (4, 12 if dtype == "bfloat16" else 6))
    save(handoff, tmp_path / "handoff")
    assert load(tmp_path / "handoff") == handoff


def test_every_violation_arrives_as_the_local_check_would_give_it(client, files):
    with client.encode(files.mixed()) as handoff:
        broken = edit(edit(handoff, "mrope.delta", None), "items.2.content_key", b"")
    with pytest.raises(InvalidHandoffError) as remote:
        client.check(broken)
    with pytest.raises(InvalidHandoffError) as local:
        check(broken)
    assert len(local.value.violations) == 2
    assert remote.value.violations == local.value.violations


def test_an_error_too_long_for_a_trailer_keeps_its_type_and_rule(client, files):
    with client.encode(ask(image(files.picture()))) as handoff:
        items = [replace(handoff.items[0], modality="音" * 5000)] * 200
    with refused("item.modality_unsupported", "音", kind=InvalidHandoffError):
        client.check(replace(handoff, items=items))


def test_a_wrong_address_is_named(qwen_services):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with (
            Client(encoder=address) as client,
            refused("rpc.unavailable", address, kind=UnavailableError),
        ):
            client.encode(ask("x"))
    with Client(encoder=qwen_services["prefill"]) as client, refused("rpc.unimplemented", "other"):
        client.encode(ask("x"))


async def test_rows_are_fetched_from_services_whose_limits_were_raised(rig):
    limits, videos = Limits(max_items=300), [synthetic.recipe(1, seed=seed) for seed in range(300)]
    async with rig.here(limits=limits, prefill={"limits": limits}) as client:
        async with await client.encode(synthetic.request(*videos)) as leased:
            fetched = await client.fetch(leased)
        answer = await client.generate(fetched, synthetic.request()).result()
    assert (fetched.leases, answer.token_ids) == ((), rig.expected(*videos))


async def test_a_handoff_that_claims_more_rows_than_memory_is_refused(rig):
    videos, width = [synthetic.recipe(1 << 15)], (1 << 32) - 1
    async with rig.here() as client, await client.encode(synthetic.request(*videos)) as handoff:
        wide = edit(handoff, "model.hidden_size", width)
        with refused("limit.held_bytes", kind=LimitExceededError):
            await client.fetch(edit(wide, "items.0.rows.shape", (1 << 15, width)))


async def test_a_refusal_of_a_large_upload_always_arrives_with_its_rule(rig):
    large = {"type": "video", "video": bytes(32 << 20)}
    async with rig.here(limits=Limits(max_media_bytes=1 << 20)) as client:
        for _ in range(100):
            with refused("limit.media_bytes", "33554432", kind=LimitExceededError):
                await client.encode(synthetic.request(large))


async def test_an_upload_that_is_cut_off_says_why(rig):
    large = synthetic.request({"type": "video", "video": bytes(512 << 20)})
    async with rig.here() as client:
        with refused("rpc.deadline_exceeded"):
            await client.encode(large, timeout=0.05)


async def test_an_upload_that_grpc_cancels_at_the_deadline_is_the_deadline(rig, monkeypatch):
    """gRPC cancels a call whose writer fails, which a deadline can bring about at any write."""

    async def fail_at_the_deadline(call):
        while call.time_remaining():  # without yielding, so that this comes before the status
            pass
        raise OSError

    monkeypatch.setattr(grpc.aio._call.StreamUnaryCall, "_done_writing", fail_at_the_deadline)
    async with rig.here() as client:
        with refused("rpc.deadline_exceeded", kind=DeadlineExceededError):
            await client.chat(synthetic.request(VIDEO), timeout=1).result()
        await until_nothing_is_held(client)


async def test_a_deadline_covers_both_stages_and_frees_the_lease(rig):
    rig.engine.after_window = asyncio.Event().wait
    async with rig.here() as client:
        with refused("rpc.deadline_exceeded", "prefill", kind=DeadlineExceededError):
            await client.chat(synthetic.request(VIDEO), timeout=3).result()
        await until_nothing_is_held(client)


async def test_the_lease_is_released_at_the_first_token_and_not_the_last(rig):
    async with rig.here() as client:
        async with client.chat(synthetic.request(VIDEO, max_tokens=1 << 19)) as stream:
            await anext(stream)
            await until_nothing_is_held(client)
        with refused("rpc.cancelled"):
            await stream.result()


@pytest.mark.parametrize("how", ["cancel", "drop", "close"])
async def test_every_way_of_giving_up_stops_the_engine_and_frees_the_lease(rig, how):
    stopped = asyncio.Event()

    async def until_stopped():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    rig.engine.after_window = until_stopped
    async with rig.here() as watcher, AsyncClient(**watcher.addresses) as client:
        stream = client.chat(synthetic.request(VIDEO))
        stream._started()
        await eventually(lambda: rig.engine.num_windows)
        assert await held_bytes(watcher) > 0
        if how == "drop":
            del stream
            gc.collect()
        else:
            await (stream.cancel() if how == "cancel" else client.close())
        await eventually(stopped.is_set)
        await until_nothing_is_held(watcher)


async def test_model_work_leaves_the_event_loop_free(qwen, files, monkeypatch):
    """These services share this test's loop, so model work that blocked it would stop the test."""
    for owner, name in [
        (qwen.encoder, "plan"),
        (qwen.encoder._model.model.visual, "forward"),
        (qwen.encoder, "lay_out"),
        (qwen.engine._language, "prefill"),
        (qwen.engine._language, "decode"),
    ]:
        entered, go_on, work = threading.Event(), threading.Event(), getattr(owner, name)

        def stalled(*args, entered=entered, go_on=go_on, work=work, **kwargs):
            entered.set()
            assert go_on.wait(20)
            return work(*args, **kwargs)

        def stalled_steps(*args, stalled=stalled):  # a generator, whose steps are the work
            return (yield from stalled(*args))

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, stalled_steps if name == "plan" else stalled)
            async with here(qwen.encoder, qwen.engine) as client:
                answering = asyncio.create_task(client.chat(ask(image(files.picture()))).result())
                await eventually(entered.is_set)
                await asyncio.gather(client.encoder_info(), client.prefill_info())
                go_on.set()
                assert (await answering).usage.completion_tokens == 4


@pytest.mark.parametrize("name", ["encoder", "prefill"])
async def test_each_service_has_info_health_and_reflection(qwen_services, name):
    service = f"mmhandoff.v1.{name.title()}Service"
    async with AsyncClient(**qwen_services) as client, open_channel(qwen_services[name]) as channel:
        info = (await getattr(client, f"{name}_info")()).info
        health = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=service)
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([question])
        [reflected] = [response async for response in call]
    assert (info.major, info.model.family, info.model.deepstack_levels) == (1, "qwen3_vl", 3)
    assert info.limits["max_prompt_tokens"] == 16_383
    assert {"inline", "grpc", "shared_memory"} <= set(info.transports)
    assert health.status == health.SERVING
    assert reflected.file_descriptor_response.file_descriptor_proto


def test_a_stream_keeps_the_request_as_it_was_when_it_was_made(client):
    request, streams = ask("x"), []
    for text in ("x", "x x x"):
        request["messages"][0]["content"][0]["text"] = text
        streams.append(client.chat(request, timeout=float("inf")))
    short, long = (stream.result().usage.prompt_tokens for stream in streams)
    assert short < long


def test_an_async_client_outlives_an_event_loop(qwen_services):
    client = AsyncClient(**qwen_services)
    with ThreadPoolExecutor(1) as pool:
        infos = [pool.submit(asyncio.run, client.encoder_info()).result() for _ in range(2)]
    assert infos[0].info == infos[1].info


def test_something_other_than_a_handoff_gets_a_hint(client):
    with refused("argument.invalid", "pass its .handoff"):
        client.generate(client.encode(ask("x"))).result()


async def test_closing_a_client_ends_its_calls_with_a_typed_error(rig):
    gate = rig.encoder.gate(0, 0)
    async with rig.here() as client:
        encoding = asyncio.create_task(client.encode(synthetic.request(VIDEO)))
        await eventually(lambda: rig.encoder.towered)
        await client.close()
        gate.set()
        with refused("rpc.cancelled", "closed", kind=CallCancelledError):
            await encoding
