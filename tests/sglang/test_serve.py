"""`mmhandoff sglang serve`: SGLang's own HTTP server, with two encoders."""

import asyncio
import json
from contextlib import AsyncExitStack

import numpy as np
import psutil
import pytest

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.transformers.encoder import TransformersEncoder
from mmhandoff.core import Limits
from mmhandoff.rpc.metadata import current_request_id
from tests.sglang.engines import MMHANDOFF, ON_A_CPU, SMALL, on_loopback, scheduler_of
from tests.support import services, tiny_models
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import EngineServer, as_message, as_response, failing, with_data_urls
from tests.support.media_host import MediaHost
from tests.support.meters import Meters
from tests.support.misleading import with_damaged_image
from tests.support.oracle import TOLERANCE, Oracle

API_KEY = "for-the-tests"
FLAGS = SMALL | {
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "api_key": API_KEY,
    "log_level": "warning",
    "log_requests": True,
    "chunked_prefill_size": 7,
    "sampling_defaults": "openai",
    "tool_call_parser": "qwen",
    "allowed_media_domains": ["127.0.0.1"],
    "limit_mm_data_per_request": json.dumps({"video": 2}),
}


class Server(EngineServer):
    async def create(self, request, **options):
        answer = await super().create(request, **options)
        if request.get("return_token_ids"):  # where vLLM has them
            [choice] = answer.choices
            answer.prompt_token_ids = choice.prompt_token_ids
            choice.token_ids = choice.response_token_ids
        return answer


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The seed gives answers with no control token or half a character."""
    return tiny_models.build(tmp_path_factory.mktemp("served"), seed=21, spare_rows=False)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module")
async def host(files):
    async with MediaHost(files.folder) as running:
        yield running


@pytest.fixture(scope="module")
async def encoders(checkpoint):
    backend = TransformersEncoder(
        Backend(name="tiny", folder=checkpoint, limits=Limits(), device="cpu")
    )
    meters = Meters([services.free_address() for _ in range(2)])
    async with AsyncExitStack() as meters.running:
        settings = {"allow_media_host": ("127.0.0.1",)}
        meters.addresses = [
            await meters.running.enter_async_context(
                services.encoder_here(backend, metrics_listen=page, **settings)
            )
            for page in meters.pages
        ]
        yield meters


@pytest.fixture(scope="module")
async def front(checkpoint, encoders, tmp_path_factory):
    address, folder = services.free_address(), tmp_path_factory.mktemp("server")
    flags = FLAGS | {"port": int(address.split(":")[1]), "log_requests_target": [str(folder)]}
    config = {name.replace("_", "-"): value for name, value in flags.items()}
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [MMHANDOFF, "sglang", "serve", checkpoint, "--config", folder / "config.yaml"]
    command += [f"--encoder={each}" for each in encoders.addresses]
    strict = {"SGLANG_TOOL_STRICT_LEVEL": "2"}  # a forced call then obeys its tool's schema
    with services.Process(command, **ON_A_CPU, **on_loopback(folder), **strict) as running:
        server = Server(running.process, address, str(checkpoint), checkpoint, API_KEY)
        async with server.client:
            await server.until_up()
            yield server
        children = psutil.Process(running.process.pid).children(recursive=True)
        running.process.terminate()
        await asyncio.to_thread(running.process.wait, 120)
        assert not psutil.wait_procs(children, 30)[1]


async def test_concurrent_chats_each_match_transformers(front, oracle, files, encoders):
    await encoders.reset()
    requests = [ask("What is"), files.mixed(), files.mixed(video_pruning_rate=0.5)]
    requests += [ask(video(files.clip(seed)), "x" * seed) for seed in range(4)]
    found = await asyncio.gather(*(front.differences(each, oracle) for each in requests))
    assert found == [[]] * len(requests)
    assert "logprobs" in await front.differences(requests[1], oracle, like=requests[2])
    assert await encoders.total("calls_total:OK:Encode") >= len(requests)
    await encoders.until_idle()


async def test_a_stream_has_the_same_text_and_n_gives_several(front, oracle, files):
    request = ask(image(files.picture()), "What is this?", temperature=0)
    chunks = [each async for each in await front.create(request, stream=True)]
    expected = oracle.answer(request | {"temperature": None}).text
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
    answer = await front.create(files.mixed(), n=3, temperature=0)
    expected = oracle.answer(files.mixed()).text
    assert [choice.message.content for choice in answer.choices] == [expected] * 3


async def test_the_responses_and_anthropic_routes_use_the_encoder(front, oracle, files, encoders):
    expected = oracle.answer(ask(part := image(files.picture()), "What is this?"))
    url = with_data_urls(part)["image_url"]["url"]
    await encoders.reset()
    fields = {"model": front.model, "temperature": 0}
    response = await front.client.responses.create(
        input=as_response(url), max_output_tokens=4, **fields
    )
    assert response.output_text == expected.text
    assert response.usage.input_tokens == len(expected.prompt)
    body = fields | {"messages": as_message(url), "max_tokens": 4}
    assert (await front.post("/v1/messages", body))["content"][0]["text"] == expected.text
    assert await encoders.total("calls_total:OK:Encode") >= 2
    with failing(400, "options.unsupported", "speed"):
        await front.post("/v1/messages", body | {"mm_processor_kwargs": {"speed": 2}})


async def test_raw_media_on_sglangs_own_route_may_share_a_batch(front, oracle, files):
    """They queue while the scheduler stands still, so that it then takes them together."""
    request = ask(image(files.picture(3, 32, 32)), "What is")
    template = oracle.processor.apply_chat_template
    messages = [{"role": "user", "content": [{"type": "image"}, *turn("", "What is")["content"]]}]
    body = {
        "text": template(messages, add_generation_prompt=True),
        "image_data": with_data_urls(request)["messages"][0]["content"][0]["image_url"]["url"],
        "sampling_params": {"temperature": 0, "max_new_tokens": 4},
        "return_logprob": True,
    }
    scheduler = scheduler_of(front.process)
    scheduler.suspend()
    raw, ours = [], []
    for number in range(6):
        salt = {"cache_salt": f"together {number}"}
        raw.append(asyncio.create_task(front.post("/generate", body | salt)))
        ours.append(asyncio.create_task(front.differences(request | salt, oracle)))
    await asyncio.sleep(1)
    scheduler.resume()
    assert await asyncio.gather(*ours) == [[]] * 6
    for answer in await asyncio.gather(*raw):
        logprobs = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
        np.testing.assert_allclose(logprobs, oracle.answer(request).logprobs, 0, TOLERANCE)


async def test_a_tool_call_goes_round(front, oracle, files):
    await front.check_tool_round_trip(files, oracle)


async def test_an_answer_obeys_a_schema(front, files):
    await front.check_schema(files)


async def test_a_list_of_frames_keeps_its_times(front, oracle, files):
    await front.check_list_of_frames(files, oracle)


async def test_media_is_sent_once(front, oracle, files, encoders):
    await front.check_media_is_sent_once(files, oracle, encoders)


async def test_the_encoders_share_a_video(front, oracle, files, encoders):
    await front.check_a_video_is_shared(files, oracle, encoders)


async def test_sglangs_own_fields_mean_the_same_with_media(front, oracle, files):
    clip, picture = video(files.clip()), image(files.picture())
    like = ask(clip, mm_processor_kwargs={"fps": 4})
    on_part = clip | {"video_url": clip["video_url"] | {"fps": 4}}
    for request in (ask(clip, video_config={"fps": 4}), ask(on_part)):
        assert await front.differences(request, oracle, like) == []
    unread = ask(picture, reasoning_effort="low", chat_template_kwargs={"mood": "good"})
    assert await front.differences(unread, oracle, ask(picture)) == []
    continued = ask(picture, continue_final_message=True)
    continued["messages"].append({"role": "assistant", "content": "It is"})
    assert await front.differences(continued, oracle) == []


async def test_what_cannot_be_honoured_is_refused_by_name(front, oracle, files):
    picture, clip = image(files.picture()), video(files.clip())
    for request, words in (
        (ask(picture, max_dynamic_patch=2), ["request.unsupported", "max_dynamic_patch"]),
        (ask(clip, video_config={"speed": 2}), ["request.unsupported", "speed"]),
        (ask(clip, video_pruning_rate="half"), ["video_pruning_rate"]),
        (ask(clip, clip, clip), ["Video count 3 exceeds limit 2"]),
        (ask(image(f"file://{files.picture()}")), ["local"]),
        (ask(image("http://localhost:1/a.png")), ["--allowed-media-domains", "localhost"]),
        (with_damaged_image(files), ["media.undecodable"]),
        (ask(picture, "x" * 4090), ["limit.prompt_tokens"]),
    ):
        for stream in (False, True):
            with failing(400, *words):
                await front.create(request, stream=stream)
    assert await front.differences(ask(picture), oracle) == []


async def test_the_encoder_downloads_and_stops_for_a_caller_that_leaves(
    front, oracle, files, host, encoders
):
    name = files.picture(40).name
    like = ask(image(files.picture(40)))
    assert await front.differences(ask(image(f"http://{host.address}/{name}")), oracle, like) == []
    [agent] = host.agents
    assert "aiohttp" in agent  # SGLang's own downloads are made with requests
    await encoders.reset()
    await front.disconnect(ask(image(f"http://{host.address}/slow/{name}")), host.stalled)
    await encoders.until("calls_total:CANCELLED:Encode", lambda count: count == 1)
    await encoders.until_idle()


async def test_sglang_knows_of_a_chat_that_is_still_being_encoded(front, files, host):
    """By the table in which it finds a duplicate, which is also what a drain waits for."""

    async def try_the_same_id():
        await host.stalled()
        with failing(400, "Duplicate request ID"):
            await front.create(ask("What is", rid="slow"))

    slow = image(f"http://{host.address}/slow/{files.picture().name}")
    host.forget_stalls()
    await front.disconnect(ask(slow, rid="slow"), try_the_same_id)


async def test_the_encoder_is_given_a_callers_request_id(front, files, caplog):
    ids = []

    def note(record):
        ids.append(current_request_id.get())
        return True

    caplog.set_level("INFO", "mmhandoff.server")
    with caplog.filtering(note):
        await front.create(ask(image(files.picture())), extra_headers={"X-Request-Id": "ticket-7"})
    assert "ticket-7" in ids


async def test_text_is_answered_while_the_encoders_are_gone(front, oracle, files, encoders):
    await encoders.running.aclose()
    for stream in (False, True):
        with failing(503, "not available"):
            await front.create(ask(image(files.picture())), stream=stream)
    url = with_data_urls(image(files.picture()))["image_url"]["url"]
    with failing(503, "not available"):
        await front.client.responses.create(model=front.model, input=as_response(url))
    assert await front.differences(ask("What is"), oracle) == []
