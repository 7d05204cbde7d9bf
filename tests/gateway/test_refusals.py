"""Bad requests, limits and lost services. Each fails alone, with OpenAI's error and our rule."""

import asyncio
import base64
import copy
import gzip
import io
import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import openai
import pytest

from mmhandoff.server.gateway import exchange
from tests.support import services, synthetic
from tests.support.chats import ask, image, video
from tests.support.fronts import WEATHER
from tests.support.misleading import DAMAGED_PART, with_damaged_image, with_mispredicted_videos
from tests.support.services import here

PATH = "/v1/chat/completions"


async def post(front, data, **headers):
    url = f"http://{front.address}{PATH}"
    async with (
        aiohttp.ClientSession() as session,
        session.post(url, data=data, headers=headers) as r,
    ):
        body = await r.json() if r.content_type == "application/json" else await r.text()
        rule = body["error"]["code"] if r.status != 200 else None
        return SimpleNamespace(outcome=(r.status, rule), body=body, headers=r.headers)


@asynccontextmanager
async def begun(front, length, data=b""):
    """A request whose body is announced, and sent only in part. Gives the answer's reader."""
    reader, writer = await asyncio.open_connection(*front.address.split(":"))
    writer.write(f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode())
    writer.write(data)
    try:
        yield reader
    finally:
        writer.close()


def rows(padding=0):
    """A body for the synthetic back ends, whose "video" is JSON and so may end in white space."""
    data = base64.b64encode(synthetic.recipe(16)["video"] + b" " * padding).decode()
    return json.dumps(ask(video(f"data:video/mp4;base64,{data}"), max_tokens=8)).encode()


@pytest.fixture
async def front(qwen, endpoint):
    async with here(qwen.encoder, qwen.engine) as client, endpoint(client) as front:
        yield front


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("request_", "rule", "param"),
    [
        (ask(image("data:image/png;base64,AAAA")), "media.undecodable", "messages[0].content[0]"),
        (ask("x", image(f"file://{__file__}")), "media.local_file", "messages[0].content[1]"),
        (
            ask(image("http://127.0.0.1:9/a.png")),
            "media.host_not_allowed",
            "messages[0].content[0]",
        ),
        (ask("x", temperature=-1), "sampling.invalid", "temperature"),
        (ask("x", logprobs=False, top_logprobs=2), "request.invalid", "top_logprobs"),
        (ask("x", best_of=2), "request.unsupported", "best_of"),
        (ask("x", tool_choice="required"), "request.invalid", "tool_choice"),
        (ask("x " * 20000), "limit.prompt_tokens", "messages"),
    ],
)
async def test_a_bad_request_is_a_400(front, request_, rule, param, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        await front.create(request_, stream=stream)
    error = raised.value
    assert (error.code, error.param, error.type) == (rule, param, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_file_that_is_damaged_past_its_header_is_a_400(front, files, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        await front.create(with_damaged_image(files), stream=stream)
    assert (raised.value.code, raised.value.param) == ("media.undecodable", DAMAGED_PART)


@pytest.mark.parametrize("counts", [[60], [60, 61, 62]], ids=["one", "three"])
async def test_videos_that_contradict_their_headers_are_answered(
    front, qwen, files, caplog, counts
):
    assert await front.differences(*with_mispredicted_videos(files, qwen.oracle, *counts)) == []
    assert caplog.text.count("again after lease.mispredicted") == 1


async def test_any_value_in_any_place_is_an_answer_or_the_callers_fault(tiny, endpoint):
    qwen = tiny("qwen3_vl", "qwen3_vl")
    values = [None, True, -1, 10**400, 1.5, "", "\0", "\udfff", [], [[]], {}, {"type": []}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    sample = ask("x", model="tiny", max_tokens=1, n=1, logprobs=True, top_logprobs=1, stream=False)
    sample["messages"].append({"role": "assistant", "tool_calls": [call], "reasoning": "x"})
    sample |= {"tools": [copy.deepcopy(WEATHER)], "stream_options": {"include_usage": True}}
    sample |= {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    sample |= {"response_format": {"type": "text"}, "logit_bias": {"1": 1}, "stop_token_ids": [1]}
    sample |= {"chat_template_kwargs": {}, "parallel_tool_calls": True, "return_token_ids": True}
    chance, statuses = random.Random(0), set()
    async with here(qwen.encoder, qwen.engine) as client, endpoint(client) as front:
        for _ in range(300):
            holder = body = copy.deepcopy(sample)
            while True:
                key = chance.choice(
                    list(holder) if isinstance(holder, dict) else range(len(holder))
                )
                if not isinstance(holder[key], dict | list) or not holder[key]:
                    break
                if chance.random() < 0.3:
                    break
                holder = holder[key]
            holder[key] = chance.choice(values)
            answer = await post(front, json.dumps(body | {"max_tokens": 1}))
            assert answer.outcome[0] in (200, 400, 404), (body, answer.body)
            statuses.add(answer.outcome[0])
    assert {200, 400} <= statuses


async def test_a_body_may_have_a_bom_or_be_compressed_but_must_be_a_json_object(rig, endpoint):
    async with rig.here() as client, endpoint(client) as front:
        assert (await post(front, b"\xef\xbb\xbf" + rows() + b"\r\n")).outcome == (200, None)
        zipped = {"Content-Encoding": "gzip"}
        assert (await post(front, gzip.compress(rows()), **zipped)).outcome == (200, None)
        for data in (b"", b"{", b"[]", b"\xff\xff\xff", b"[" * 100_000):
            assert (await post(front, data)).outcome == (400, "request.invalid")


async def test_a_body_of_very_many_or_very_deep_values_is_refused(rig, endpoint):
    tool = '{"function": {"name": "f", "parameters": {"x": ' + "[" * 700 + "]" * 700 + "}}}"
    async with rig.here() as client, endpoint(client) as front:
        many = json.dumps(json.loads(rows()) | {"metadata": [[]] * 300_000}).encode()
        assert (await post(front, io.BytesIO(many))).outcome == (413, "limit.body_values")
        deep = await post(front, f'{{"tool_choice": "required", "tools": [{tool}]}}')
        assert (deep.outcome, deep.body["error"]["param"]) == ((400, "request.invalid"), "tools")


@pytest.mark.slow
async def test_a_video_of_100_mb_fits_the_default_limit(rig, endpoint):
    async with rig.here() as client, endpoint(client) as front:
        assert (await post(front, io.BytesIO(rows(100 << 20)))).outcome == (200, None)


async def test_a_body_past_the_limit_is_refused_before_it_is_read(rig, endpoint):
    async def chunked():
        for _ in range(3):
            yield b" " * 500

    async with rig.here() as client, endpoint(client, max_body_bytes=1000) as front:
        async with begun(front, 1001) as reader:
            assert b" 413 " in await reader.readline()
        assert (await post(front, chunked())).outcome == (413, "limit.body_bytes")
        bomb = gzip.compress(b" " * 500_000)
        assert (await post(front, bomb, **{"Content-Encoding": "gzip"})).outcome[0] == 413
        assert (await post(front, rows())).outcome == (200, None)


@pytest.mark.parametrize(
    ("limit", "rule"),
    [({"max_total_body_bytes": 1000}, "held_bytes"), ({"max_requests": 1}, "requests")],
)
async def test_overload_is_a_429_until_the_other_caller_leaves(rig, endpoint, limit, rule):
    async with rig.here() as client, endpoint(client, **limit) as front:
        async with begun(front, 999, b" " * 990):
            await services.until_metric(front.address, "held_bytes", lambda held: held == 990)
            refused = await post(front, rows())
        assert refused.outcome == (429, f"overload.{rule}")
        assert int(refused.headers["Retry-After"]) >= 1
        await services.until_metric(front.address, "held_bytes", lambda held: held == 0)
        assert (await post(front, rows())).outcome == (200, None)


async def test_a_burst_waits_its_turn_for_the_services(rig, endpoint):
    async with (
        rig.here(max_requests=2, prefill={"max_requests": 2}) as client,
        endpoint(client, max_concurrency=2) as front,
    ):
        answers = await asyncio.gather(*(post(front, rows(number)) for number in range(30)))
    assert [each.outcome for each in answers] == [(200, None)] * 30


async def test_a_body_that_stalls_gives_up_its_place(rig, endpoint, monkeypatch):
    monkeypatch.setattr(exchange, "_IDLE_SECONDS", 0.1)
    async with rig.here() as client, endpoint(client) as front, begun(front, 9, b"{") as reader:
        assert b" 408 " in await reader.readline()
        await services.until_metric(front.address, "held_bytes", lambda held: held == 0)


async def test_a_caller_that_never_reads_gives_up_its_place(rig, endpoint, monkeypatch):
    monkeypatch.setattr(exchange, "_IDLE_SECONDS", 1)
    name = "m" * 100_000  # it is in every chunk, so the socket's buffers soon fill
    body = json.dumps(json.loads(rows()) | {"stream": True, "max_tokens": 2000}).encode()
    async with (
        rig.here() as client,
        endpoint(client, model_name=name) as front,
        begun(front, len(body), body),
    ):
        await services.until_metric(front.address, "calls_total:CANCELLED:chat", bool)


async def test_what_the_engine_lacks_is_a_400_that_names_the_field(rig, endpoint):
    async with rig.here() as client, endpoint(client) as front:
        refused = await post(front, json.dumps(json.loads(rows()) | {"min_p": 0.1}))
        assert refused.outcome == (400, "version.feature_unsupported")
        assert "'min_p'" in refused.body["error"]["message"]
        await services.until_nothing_is_held(client)


@pytest.mark.parametrize("lost", ["encoder", "prefill"])
async def test_without_a_service_it_is_a_503(rig, endpoint, lost):
    async with rig.here() as client:
        client.addresses[lost] = services.free_address()
        async with endpoint(client) as front:
            refused = await post(front, rows(), **{"X-Request-Id": "mine"})
            status, _ = await asyncio.to_thread(services.get, front.address, "/health")
    assert (refused.outcome, status) == ((503, "rpc.unavailable"), 503)
    assert refused.headers["X-Request-Id"] == "mine"
