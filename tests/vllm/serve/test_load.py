"""Bursts, full workers and callers that leave: each gets its turn, and no lease is left."""

import asyncio
import json

from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.fronts import as_message, as_response, with_data_urls
from tests.vllm import served
from tests.vllm.served import LONG, failing


async def test_a_burst_past_the_encoders_limit_waits_its_turn(front, files):
    requests = [ask(image(files.picture(seed, 32, 32)), max_tokens=1) for seed in range(200)]
    answers = await asyncio.gather(*map(front.create, requests))
    assert [each.usage.completion_tokens for each in answers] == [1] * 200


async def test_slow_videos_leave_turns_for_images(front, encoders, host, oracle, question):
    slow = [ask(video(f"http://{host.address}/slow/{number}")) for number in range(60)]
    waiting = [asyncio.create_task(front.create(each)) for each in slow]
    await encoders.until("queue_depth:requests", lambda count: count >= 48)
    assert await front.differences(question, oracle) == []
    assert encoders.metric("queue_depth:requests") == 48
    assert all(task.cancel() for task in waiting)
    await encoders.until_idle()
    host.forget_stalls()


async def test_a_request_that_vllm_refuses_after_rendering_keeps_no_lease(
    front, encoders, question
):
    before = encoders.metric("calls_total:OK:Encode")
    with failing(400, "logprobs"):
        await front.create(question, logprobs=True, top_logprobs=99)
    assert encoders.metric("calls_total:OK:Encode") == before + 1


async def test_leases_end_long_before_the_answer(front, encoders, question):
    ended = front.metric("request_success_total")
    async with await front.create(question | LONG, n=2, stream=True) as stream:
        await anext(stream)
        await encoders.until_idle()
        assert front.metric("request_success_total") == ended


async def test_a_worker_with_no_room_gives_a_429_even_to_a_stream(front, files):
    # Each is more than half of HELD_ROWS.
    held, large = (ask(image(files.picture(seed, 1120, 1120))) for seed in (0, 1))
    url = with_data_urls(large)["messages"][0]["content"][0]["image_url"]["url"]
    async with await front.create(held | LONG, stream=True) as holding:
        await anext(holding)
        for stream in (False, True):
            with failing(429, "overload.held_bytes") as caught:
                await front.create(large, stream=stream)
            assert caught.value.response.headers["x-stamp"] == "seen"
            with failing(429, "overload.held_bytes", "rate_limit_error"):
                await front.anthropic.messages.create(
                    model=front.model, messages=as_message(url), max_tokens=4, stream=stream
                )
            with failing(429, "overload.held_bytes"):
                await front.client.responses.create(
                    model=front.model, input=as_response(url), max_output_tokens=4, stream=stream
                )


async def test_no_lease_is_left_after_100_disconnects(front, encoders, host, oracle, question):
    stalling = ask(*question["messages"][0]["content"], image(f"http://{host.address}/slow/a"))

    async def hang_up(request, moment, stream):
        call = asyncio.create_task(front.create(request | LONG, stream=stream))
        await moment()
        assert call.cancel(), "the answer began before the caller could leave"
        await asyncio.wait([call])

    async def is_running():
        return await asyncio.to_thread(front.metric, "num_requests_running")

    async def has_stopped():
        return not await is_running()

    for number in range(20):
        await hang_up(stalling, host.stalled, stream=number % 2 == 1)
    with front.paused():
        for number in range(40):
            await hang_up(question, lambda: encoders.until("leases", bool), stream=number % 2 == 1)
            await encoders.until_idle()
    for _ in range(20):
        await services.eventually(has_stopped)
        await hang_up(question, lambda: services.eventually(is_running), stream=False)
    for _ in range(20):
        await front.disconnect(question | LONG, None)
    await encoders.until_idle()
    await services.eventually(has_stopped)
    assert await front.differences(question, oracle) == []


async def test_vllms_benchmark_completes_with_images(front, encoders, tmp_path):
    before = encoders.metric("calls_total:OK:Encode")
    plain = "--extra-body", json.dumps(served.PLAIN)
    result = await asyncio.to_thread(
        served.benchmark, front.url, front.model, tmp_path, 16, 4, *plain
    )
    assert result == (16, 0, 64)
    assert encoders.metric("calls_total:OK:Encode") == before + 16
