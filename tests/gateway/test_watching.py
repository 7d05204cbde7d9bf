"""The endpoint's own latency metrics and log line."""

import asyncio
import base64
import logging

import openai
import pytest

from tests.support.rig import Rig
from tests.support.services import eventually, metric, until_metric
from tests.support.synthetic import NUM_TOKENS, recipe

URL = f"data:video/mp4;base64,{base64.b64encode(recipe(64)['video']).decode()}"
CHAT = {
    "model": "tiny",
    "messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": URL}}]}],
    "max_tokens": NUM_TOKENS,
    "temperature": 0,
}


@pytest.fixture
def rig(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mmhandoff")
    return Rig(tmp_path, 64)


def client_of(front):
    return openai.AsyncOpenAI(base_url=f"http://{front.address}/v1", api_key="k", max_retries=0)


async def chat_line(caplog):
    await eventually(lambda: "chat" in caplog.messages)
    return caplog.records[caplog.messages.index("chat")].facts


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_is_timed_whether_or_not_it_is_streamed(rig, endpoint, caplog, stream):
    async with rig.here() as services, endpoint(services) as front, client_of(front) as client:
        answer = await client.chat.completions.create(**CHAT, stream=stream)
        if stream:
            assert [chunk async for chunk in answer]
        await until_metric(front.address, "request_seconds_count:chat", lambda count: count == 1)
        assert await metric(front.address, "time_to_first_token_seconds_count") == 1
        assert await metric(front.address, "inter_token_latency_seconds_count") == NUM_TOKENS - 1
    line = await chat_line(caplog)
    sizes = "items", "prompt_tokens", "cached_tokens", "completion_tokens", "fetched_bytes"
    assert [line[name] for name in sizes] == [1, 66, 0, NUM_TOKENS, 64 * 128]
    assert line["body_bytes"] > len(URL)
    own = [line[f"{stage}_ms"] for stage in ("body", "parse", "queue", "services", "stream")]
    assert sum(own) <= line["ms"] + 0.5
    assert line["upload_ms"] <= line["services_ms"] <= line["first_token_ms"]


async def test_a_caller_that_leaves_before_a_token_was_waiting_for_the_services(
    rig, endpoint, caplog
):
    gate = rig.encoder.gate(0, 0)
    async with rig.here() as services, endpoint(services) as front, client_of(front) as client:
        call = asyncio.create_task(client.chat.completions.create(**CHAT))
        await eventually(lambda: rig.encoder.towered)
        call.cancel()
        line = await chat_line(caplog)
        gate.set()
    assert (line["code"], line["stage"]) == ("CANCELLED", "services")
    assert line["queue_ms"] + line["services_ms"] <= line["ms"] + 0.2
