"""Under `mmhandoff vllm serve`, an encoder sends only the rows that vLLM lacks."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support import services
from tests.support.chats import turn
from tests.vllm import served
from tests.vllm.gated import GatedEncoder, long_video
from tests.vllm.served import LONG

HELD_ROWS = 1400  # of 1 KiB each: room for one long video


@pytest.fixture(scope="module")
def encoder(checkpoint, tmp_path_factory):
    with GatedEncoder(checkpoint, tmp_path_factory.mktemp("gated")) as running:
        yield running


@pytest.fixture(scope="module")
async def front(checkpoint, encoder, tmp_path_factory):
    """vLLM's development routes can empty its caches, and preempt every request."""
    command = [services.MMHANDOFF, "vllm", "serve", checkpoint, "--encoder", encoder.address]
    command += [f"--max-held-bytes={HELD_ROWS << 10}", "--transport=grpc", "--no-enable-scale-out"]
    folder = tmp_path_factory.mktemp("front")
    config, environment = {"trust_request_mm_kwargs": True}, {"VLLM_SERVER_DEV_MODE": "1"}
    async with served.server(command, folder, checkpoint, config, **environment) as running:
        yield running


@pytest.fixture(autouse=True)
async def nothing_is_left_held(encoder, front):
    yield
    await encoder.until_idle()


def next_turn(request):
    more = [turn("assistant", "A clip."), turn("user", "Of what?")]
    return request | {"messages": request["messages"] + more}


async def test_a_later_turn_about_a_video_fetches_no_rows(front, encoder, oracle, files):
    request, before = long_video(files, 0, "What is this?"), encoder.rows_sent
    await front.create(request)
    assert encoder.rows_sent - before == 1280
    assert await front.differences(next_turn(request), oracle) == []
    assert encoder.rows_sent - before == 1280


async def test_chats_about_one_clip_fetch_it_once_and_fit_the_budget_together(
    front, encoder, files
):
    before = encoder.rows_sent
    async with AsyncExitStack() as streams:

        async def begin(number):
            request = long_video(files, 1, **LONG)
            request["messages"].insert(0, turn("system", str(number)))  # so that they share no KV
            await anext(await streams.enter_async_context(await front.create(request, stream=True)))

        ended = front.metric("request_success_total")
        await asyncio.gather(*map(begin, range(3)))
        assert front.metric("request_success_total") == ended
    assert encoder.rows_sent - before == 1280


async def test_rows_under_a_prefix_hit_are_fetched_only_after_a_preemption(
    front, encoder, oracle, files
):
    request = long_video(files, 2, "them" * 40)
    for each in (request, long_video(files, 3)):  # the second takes the room of the first's rows
        await front.create(each)
    before = encoder.rows_sent
    async with await front.create(request | LONG, stream=True) as stream:
        await anext(stream)
        assert (encoder.rows_sent - before, encoder.metric("leases")) == (0, 1)
        await front.post("/reset_prefix_cache?reset_running_requests=true", {})
        await encoder.until_idle()
        assert encoder.rows_sent - before == 1280
        assert await front.differences(next_turn(request), oracle) == []  # from the KV made anew
        assert front.metric("num_requests_running") == 1


async def test_prefill_starts_while_a_video_is_being_encoded(front, encoder, oracle, files):
    async def has_running(count):
        return await asyncio.to_thread(front.metric, "num_requests_running") == count

    await services.eventually(lambda: has_running(0))
    with encoder.stopping_after(512):
        answer = asyncio.create_task(front.differences(long_video(files, 4), oracle))
        await services.eventually(lambda: has_running(1))
    assert await answer == []


async def test_a_chat_with_no_room_beside_one_still_being_encoded_is_run_again(
    front, encoder, oracle, files
):
    early = encoder.metric("calls_total:OK:Encode") + 2
    with encoder.stopping_after(512):
        answers = asyncio.gather(*(front.differences(long_video(files, n), oracle) for n in (5, 6)))
        await encoder.until("calls_total:OK:Encode", lambda count: count == early)
        await encoder.until("queue_depth:requests", lambda count: count == 1, 120)
    assert await answers == [[], []]
