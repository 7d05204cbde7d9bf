"""The manual's plain `vllm serve` line, with two API servers and encoders that come and go."""

import asyncio
import json
import time
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import jsonschema
import openai
import pytest

from tests.support import services
from tests.support.certificates import issue
from tests.support.chats import ask, image, video
from tests.support.fronts import SCHEMA, WEATHER
from tests.support.media_host import MediaHost
from tests.vllm import served
from tests.vllm.served import failing


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Under mutual TLS and a token, so every answer shows that both callers have both."""
    folder = tmp_path_factory.mktemp("secrets")
    keys, token = issue(folder, "ours"), folder / "token"
    token.write_text("0123456789abcdef" * 2)
    addresses = [services.free_address(), services.free_address()]
    shared = {"tls_cert": str(keys.cert), "tls_key": str(keys.key), "token_file": str(token)}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
    own = {"encoder": addresses, "allow_encoder": ["127.0.0.1"], "transport": "grpc"}
    return SimpleNamespace(
        addresses=addresses,
        settings=shared | own | {"tls_ca": str(keys.ca)},
        flags=[*flags, f"--tls-client-ca={keys.ca}"],
    )


@pytest.fixture(scope="module")
async def front(checkpoint, fleet, tmp_path_factory):
    """It starts while no encoder is up."""
    command = [served.VLLM, "serve", *served.plain_line(checkpoint, **fleet.settings)]
    config = {
        "api_server_count": 2,
        "served_model_name": "ours",
        "mm_processor_kwargs": {"fps": 4},
        "default_chat_template_kwargs": {"add_vision_id": True},
    }
    folder = tmp_path_factory.mktemp("plain")
    async with served.server(command, folder, checkpoint, config) as running:
        yield running


@pytest.fixture
async def host(files):
    async with MediaHost(files.folder) as running:
        yield running


@pytest.fixture
def start(checkpoint, fleet):
    """Starts the encoders of those numbers, and waits until they listen."""
    with ExitStack() as stack:

        def start(numbers, *flags):
            listening = [f"--listen={fleet.addresses[number]}" for number in numbers]
            started = [served.Encoder(checkpoint, *fleet.flags, own, *flags) for own in listening]
            for each in started:
                stack.enter_context(each.process)
            assert all(each.process.address for each in started)
            return started

        yield start


async def until_reached(front, question):
    """Each API server has its own channel, which pauses for up to 1.2 s after it fails to connect.

    A connection stays with one server, so each try has a new one, and the tries outlast that pause.
    """
    since, in_a_row = time.monotonic(), 0

    async def is_reached():
        nonlocal since, in_a_row
        try:
            await front.create(question, extra_headers={"Connection": "close"})
            in_a_row += 1
        except openai.InternalServerError:
            since, in_a_row = time.monotonic(), 0
        return in_a_row >= 8 and time.monotonic() > since + 2.5

    await services.eventually(is_reached)


async def test_with_no_encoder_text_is_answered_and_media_is_a_503(front, oracle, host, files):
    assert await front.differences(ask("What is"), oracle) == []
    for stream in (False, True):
        with failing(503, "rpc.unavailable") as caught:
            url = f"http://{host.address}/{files.picture().name}"
            await front.create(ask(image(url)), stream=stream)
        assert "127.0.0.1" not in caught.value.message
    assert host.agents == []


async def test_two_encoders_share_the_work_and_either_is_enough(front, start, oracle, files):
    class WithFlags:
        def answer(self, request):
            flags = {"mm_processor_kwargs": {"fps": 4}}
            return oracle.answer(
                request | flags | {"chat_template_kwargs": {"add_vision_id": True}}
            )

    encoders = start([0, 1])
    seeds = count()  # the picture is the largest item, so it chooses the encoder

    async def have_both_worked():
        requests = [ask(video(files.clip()), image(files.picture(next(seeds)))) for _ in range(4)]
        found = await asyncio.gather(*(front.differences(each, WithFlags()) for each in requests))
        assert found == [[]] * 4
        return all(each.metric("row_bytes_total:grpc") for each in encoders)

    await until_reached(front, ask(image(files.picture())))
    await services.eventually(have_both_worked, 120)
    for each in encoders:
        await each.until_idle()
    encoders[0].process.process.kill()
    encoders[0].process.process.wait()
    for seed in range(8):
        assert await front.differences(ask(image(files.picture(seed))), WithFlags()) == []


async def test_one_encoder_from_overload_to_its_death(front, start, host, files):
    flags = ["--max-requests=1", "--lease-seconds=3", f"--allow-media-host={host.address}"]
    [encoder] = start([0], *flags)
    question = ask(image(files.picture()))
    await until_reached(front, question)

    stalling = asyncio.create_task(front.create(ask(image(f"http://{host.address}/slow/a"))))
    await host.stalled()
    for stream in (False, True):
        with failing(429, "overload.requests") as caught:
            await front.create(question, stream=stream)
        assert int(caught.value.response.headers["retry-after"]) > 0
    stalling.cancel()
    await encoder.until_idle()

    with front.paused():  # for longer than a lease, which is renewed at each third
        waiting = asyncio.create_task(front.create(question))
        before = encoder.metric("calls_total:OK:Renew")
        await encoder.until("calls_total:OK:Renew", lambda now: now > before + 3)
    assert (await waiting).usage.completion_tokens > 0
    await encoder.until_idle()

    with front.paused():  # a lease that was forgotten would be renewed for ever
        for stream in (False, True):
            leaving = asyncio.create_task(front.create(question, stream=stream))
            await encoder.until("leases", bool)
            assert leaving.cancel()
            await encoder.until_idle()

    with front.paused():
        before = encoder.metric("calls_total:OK:Renew")
        doomed = asyncio.create_task(front.create(question, stream=True))
        await encoder.until("calls_total:OK:Renew", lambda now: now > before)
        encoder.process.process.kill()
        encoder.process.process.wait()
    with failing(503, "rpc.unavailable"):  # it was tried again, with no encoder left
        await doomed


async def test_workers_call_no_encoder_that_is_not_listed(front, start, fleet, files):
    [encoder] = start([1], f"--advertise={fleet.addresses[1].replace('127.0.0.1', 'localhost')}")

    async def is_refused():
        with pytest.raises(openai.InternalServerError) as caught:
            await front.create(ask(image(files.picture())))
        return "lease.encoder_not_allowed" in caught.value.message

    await services.eventually(is_refused)
    await encoder.until_idle()


async def test_vllm_holds_a_forced_call_to_its_schema_only_if_the_tool_is_strict(front):
    async def arguments(strict):
        tool = WEATHER | {"function": WEATHER["function"] | {"strict": strict}}
        forced = {"type": "function", "function": {"name": "weather"}}
        request = ask("Weather?", max_tokens=99, return_token_ids=True)
        answer = await front.create(request, tools=[tool], tool_choice=forced, temperature=0)
        return [call.function.arguments for call in answer.choices[0].message.tool_calls or ()]

    [held] = await arguments(True)
    jsonschema.validate(json.loads(held), SCHEMA)
    assert not any("metric" in free for free in await arguments(False))
