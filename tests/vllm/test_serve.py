"""`mmhandoff vllm serve`, through the official clients, against transformers in one process."""

import asyncio
import json
from functools import partial

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core.envelope import to_json
from tests.support import services
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import WEATHER, Meters, uuids_alone, with_data_urls
from tests.support.misleading import DAMAGED_PART, with_damaged_image, with_mispredicted_videos
from tests.vllm import served
from tests.vllm.served import LONG, failing

HELD_ROWS = 2048  # of 1 KiB each
STREAMED = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
async def host(files):
    async with served.MediaHost(files.folder) as running:
        yield running


@pytest.fixture(scope="module")
def encoders(checkpoint, host):
    """No lease expires while the tests run."""
    flags = ["--lease-seconds=3600", f"--allow-media-host={host.address}"]
    flags += [f"--allow-media-host={host.address.replace('127.0.0.1', 'localhost')}"]
    one, other = (served.Encoder(checkpoint, *flags, "--inline-bytes=2048") for _ in range(2))
    with one.process, other.process:
        both = served.Metered(one.pages + other.pages)
        both.addresses = [one.process.address, other.process.address]
        yield both


@pytest.fixture(scope="module")
async def front(checkpoint, encoders, tmp_path_factory):
    command = [services.MMHANDOFF, "vllm", "serve", checkpoint, "-tp", "1"]
    for address in encoders.addresses:
        # Not the name that it advertises, which the workers are therefore not allowed to call.
        command += ["--encoder", address.replace("127.0.0.1", "localhost")]
    command += [f"--max-held-bytes={HELD_ROWS << 10}", "--reserve-seconds=0"]
    command += ["--limit-mm-per-prompt.video", "2", "--middleware", "tests.vllm.served.stamp"]
    config = {
        "tool_strict_level": "parameter",
        "reasoning_parser": "qwen3",
        "default_chat_template_kwargs": {"enable_thinking": False},
        "trust_request_mm_kwargs": True,
        "trust_request_chat_template": True,
        "allowed_media_domains": ["127.0.0.1"],
        "enable_prompt_tokens_details": True,
    }
    environment = {"PYTHONPATH": str(services.ROOT), "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    folder = tmp_path_factory.mktemp("front")
    async with served.server(command, folder, checkpoint, config, **environment) as running:
        yield running


@pytest.fixture(autouse=True)
async def no_lease_is_left(encoders, front):
    yield
    await encoders.until_idle()


@pytest.fixture
def picture(files):
    return with_data_urls(image(files.picture()))["image_url"]["url"]


@pytest.fixture
def question(files):
    return ask(image(files.picture()), "What is this?")


def as_response(url):
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    return [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What is this?"}]}]


def as_message(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return [turn("user", {"type": "image", "source": source}, "What is this?")]


async def test_concurrent_chats_each_match_transformers(front, oracle, files):
    requests = [
        ask("What is", max_tokens=8),
        files.mixed(max_tokens=12),
        files.mixed(video_pruning_rate=0.5, max_tokens=12),
        files.mixed(mm_processor_kwargs={"fps": 4}),
        ask(image(files.picture()), image(files.picture())),
        ask(image(files.picture(0, 32, 32))),  # its rows are inline
        *(ask(video(files.clip(seed % 2)), "x" * seed) for seed in range(4)),
    ]
    found = await asyncio.gather(*(front.differences(each, oracle) for each in requests))
    assert found == [[]] * len(requests)


async def test_the_comparison_catches_another_picture(front, oracle, files, question):
    class Misled:
        def answer(self, _):
            return oracle.answer(ask(image(files.picture(1)), "What is this?"))

    assert "logprobs" in await front.differences(question, Misled())


async def test_a_tool_round_trip_has_the_prompt_of_transformers(front, oracle, files):
    await front.check_tool_round_trip(files, oracle)


@pytest.mark.parametrize("content", [None, "", "Let me see."])
async def test_a_call_may_come_with_any_content(front, oracle, question, content):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"x": 1}'}}
    question["messages"] += [
        {"role": "assistant", "content": content, "tool_calls": [call], "reasoning": "Hm."},
        {"role": "tool", "content": "Snow", "tool_call_id": "a"},
    ]
    assert await front.differences(question | {"tools": [WEATHER]}, oracle) == []


async def test_an_answer_obeys_a_json_schema(front, files):
    await front.check_schema(files)


async def test_the_reasoning_parser_reads_the_answer(front, oracle, question):
    thinking = question | {"chat_template_kwargs": {"enable_thinking": True}}
    message = (await front.create(thinking, temperature=0)).choices[0].message
    assert (message.reasoning, message.content) == (oracle.answer(question).text, None)


async def test_choices_share_one_fetch(front, encoders, oracle, question):
    before = encoders.metric("row_bytes_total:shared_memory")
    question["cache_salt"] = "new to the prefix cache"
    answer = await front.create(
        question | {"return_token_ids": True}, n=3, temperature=1, top_p=1e-9
    )
    assert [each.token_ids for each in answer.choices] == [oracle.answer(question).token_ids] * 3
    assert encoders.metric("row_bytes_total:shared_memory") - before == 6 << 10


async def test_beam_search_has_its_rows_at_every_step(front, oracle, files):
    for text in ("first", "and then a second"):  # the same item, under other leases and positions
        request = ask(text, image(files.picture(3)))
        answer = await front.create(request | {"use_beam_search": True}, temperature=0)
        assert answer.choices[0].message.content == oracle.answer(request).text


async def test_every_route_that_answers_gives_the_same_text(front, oracle, question, picture):
    expected = oracle.answer(question).text
    chunks = await front.create(question, temperature=0, stream=True)
    assert "".join([each.choices[0].delta.content or "" async for each in chunks]) == expected

    body = with_data_urls(question) | {"temperature": 0}
    assert (await front.post("/invocations", body))["choices"][0]["message"]["content"] == expected
    batch = await front.post(
        "/v1/chat/completions/batch", body | {"messages": [body["messages"]] * 2}
    )
    assert [each["message"]["content"] for each in batch["choices"]] == [expected] * 2

    message = await front.anthropic.messages.create(
        model=front.model, messages=as_message(picture), max_tokens=4, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected


async def test_a_response_may_be_streamed_continued_or_left_to_run(
    front, oracle, question, picture
):
    expected = oracle.answer(question)
    create = partial(
        front.client.responses.create, model=front.model, max_output_tokens=4, temperature=0
    )
    first = await create(input=as_response(picture), truncation="auto")
    assert (first.output_text, first.usage.input_tokens) == (expected.text, len(expected.prompt))
    events = [each async for each in await create(input=as_response(picture), stream=True)]
    assert events[-1].response.output_text == expected.text

    question["messages"] += [turn("assistant", expected.text), turn("user", "And?")]
    second = await create(input="And?", previous_response_id=first.id)
    assert second.output_text == oracle.answer(question).text

    with front.paused():
        queued = await create(input=as_response(picture), background=True)

    async def is_answered():
        return (await front.client.responses.retrieve(queued.id)).output_text == expected.text

    await services.eventually(is_answered)


async def test_routes_that_count_tokens_count_the_encoders(front, oracle, files, question, picture):
    pruned = files.mixed(video_pruning_rate=0.5)
    counted = await front.post("/tokenize", with_data_urls(pruned))
    assert counted["tokens"] == oracle.answer(pruned).prompt
    counted = await front.anthropic.messages.count_tokens(
        model=front.model, messages=as_message(picture)
    )
    assert counted.input_tokens == len(oracle.answer(question).prompt)


async def test_a_prompt_is_counted_even_if_it_could_not_be_answered(front, oracle, files):
    request = ask(video(files.clip(0, 1024, 32)), video_pruning_rate=0.9)
    counted = await front.post("/tokenize", with_data_urls(request))
    assert counted["tokens"] == oracle.answer(request).prompt


async def test_a_list_of_frames_is_a_video(front, oracle, files):
    await front.check_list_of_frames(files, oracle)


async def test_the_turns_of_a_chat_upload_its_video_once(front, encoders, oracle, files):
    await front.check_media_is_sent_once(files, oracle, Meters(encoders.pages))


@pytest.mark.parametrize("modality", ["image", "video"])
async def test_a_uuid_stands_for_media_in_every_form_that_vllm_takes(
    front, oracle, files, modality
):
    part = image(files.picture(152)) if modality == "image" else video(files.clip(152))
    kind, embeds = f"{modality}_url", f"{modality}_embeds"
    others = [{kind: None}, {"type": embeds, embeds: None}]
    if modality == "image":
        others += [{"image_pil": None}, {"type": "image_pil", "image_pil": None}]
    alone = [*uuids_alone(modality, "7"), *(each | {"uuid": "7"} for each in others)]
    await front.check_uuid(part | {"uuid": "7"}, [*alone, alone[0] | {"uuid": 7}], oracle)


async def test_a_response_takes_a_uuid_too(front, oracle, question, picture):
    for url in (picture, None):
        [message] = as_response(url)
        message["content"][0]["uuid"] = "in a response"
        answer = await front.client.responses.create(
            model=front.model, input=[message], max_output_tokens=4, temperature=0
        )
        assert answer.output_text == oracle.answer(question).text


async def test_a_conversation_names_its_earlier_pictures(front, oracle, files):
    await front.check_uuids_in_a_conversation(files, oracle)


async def test_two_encoders_share_a_request(front, encoders, oracle, files):
    await front.check_items_are_shared(files, oracle, meters := Meters(encoders.pages))
    await front.check_a_video_is_shared(files, oracle, meters)


async def test_a_part_has_options_of_its_own(front, oracle, files):
    clip = video(files.clip())
    like = ask(clip, mm_processor_kwargs={"fps": 4})
    assert await front.differences(ask(clip | {"fps": 4}), oracle, like) == []


async def test_max_pixels_also_bounds_a_video_as_in_vllm(front, oracle, files):
    size = {"size": {"shortest_edge": 1024, "longest_edge": 8192}}
    for media in ([video(files.clip())], [video(files.clip()), image(files.picture(0, 192, 96))]):
        expected = oracle.inputs(ask(*media, mm_processor_kwargs=size))["input_ids"][0].tolist()
        request = ask(*media, mm_processor_kwargs={"max_pixels": 8192}, return_token_ids=True)
        assert (await front.create(request)).prompt_token_ids == expected
        assert len(expected) < oracle.inputs(ask(*media))["input_ids"].shape[1]


async def test_a_burst_past_the_encoders_limit_waits_its_turn(front, files):
    requests = [ask(image(files.picture(seed, 32, 32)), max_tokens=1) for seed in range(200)]
    answers = await asyncio.gather(*map(front.create, requests))
    assert [each.usage.completion_tokens for each in answers] == [1] * 200


async def test_only_the_encoder_downloads(front, encoders, host, oracle, files, question):
    remote = ask(image(f"http://{host.address}/{files.picture().name}"), "What is this?")
    answer = await front.create(remote, temperature=0)
    assert answer.choices[0].message.content == oracle.answer(question).text
    [agent] = host.agents
    assert "vllm" not in agent.lower()


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"add_vision_id": True}},
        {"chat_template_kwargs": {"never_read": 1}, "reasoning_effort": "none"},
        {"add_generation_prompt": False},
        {"tools": [WEATHER], "tool_choice": "none"},
        {"truncate_prompt_tokens": 1000, "add_special_tokens": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_a_field_is_honoured(front, oracle, question, fields):
    assert await front.differences(question | fields, oracle) == []


async def test_a_final_message_is_continued_and_echoed(front, oracle, question):
    question["messages"].append({"role": "assistant", "content": "It is"})
    question |= {"continue_final_message": True, "add_generation_prompt": False}
    answer = await front.create(
        question | {"echo": True, "return_prompt_text": True}, temperature=0
    )
    expected = oracle.answer(question)
    assert answer.choices[0].message.content == "It is" + expected.text.rstrip("\ufffd")
    assert answer.prompt_text == oracle.processor.decode(expected.prompt)


async def test_a_developer_speaks_as_the_system_and_a_uuid_hides_no_new_media(front, oracle, files):
    for seed in (4, 5):
        part = image(files.picture(seed))
        sent = [turn("developer", "Be brief."), turn("user", part | {"uuid": "same"})]
        meant = {"messages": [turn("system", "Be brief."), turn("user", part)], "max_tokens": 4}
        answer = await front.create(meant | {"messages": sent}, temperature=0, logprobs=True)
        logprobs = [each.logprob for each in answer.choices[0].logprobs.content]
        assert logprobs == pytest.approx(oracle.answer(meant).logprobs, abs=1e-4)


async def test_the_cache_salt_keeps_callers_apart(front, files):
    hits = []
    for salt in "aba":
        usage = (await front.create(ask(image(files.picture()), "x" * 99, cache_salt=salt))).usage
        hits.append(usage.prompt_tokens_details.cached_tokens > 0)
    assert hits == [False, False, True]


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"chat_template": "{{ messages }}"}, "request.unsupported"),
        ({"truncate_prompt_tokens": 8}, "request.unsupported"),
        ({"media_io_kwargs": {"video": {"num_frames": 2}}}, "request.unsupported"),
        ({"documents": [{"title": "a", "text": "b"}]}, "request.unsupported"),
        ({"mm_processor_kwargs": {"unheard_of": 1}}, "options.unsupported"),
        ({"video_pruning_rate": "half"}, "request.invalid"),
    ],
    ids=str,
)
async def test_a_field_is_refused_by_name(front, question, fields, rule):
    with failing(400, rule, *fields):
        await front.create(question | fields)


async def test_a_chat_with_no_media_keeps_vllms_options(front, encoders):
    before = encoders.metric("calls_total:OK:Encode")
    fields = {"chat_template": "one two three four", "truncate_prompt_tokens": 3}
    assert (await front.create(ask("Hello", **fields))).usage.prompt_tokens == 3
    assert encoders.metric("calls_total:OK:Encode") == before


async def test_a_part_is_refused_by_name(front, host, files, picture):
    elsewhere = f"http://{host.address.replace('127.0.0.1', 'localhost')}/{files.picture().name}"
    cases = [
        ([{"type": "image_embeds", "image_embeds": "AAAA"}], "image_embeds"),
        ([{"type": "audio_url", "audio_url": {"url": picture}}], "audio_url"),
        ([{"type": "image_url", "image_url": {"url": ""}}], "has no URL"),
        ([{"type": "image_embeds", "image_embeds": "AAAA", "uuid": "a"}], "image_embeds"),
        ([image(picture) | {"resized_height": 64}], "resized_height"),
        ([image(files.picture())], "media.local_file"),
        ([image(files.picture().as_uri())], "media.local_file"),
        ([{"image_url": files.picture().as_uri()}], "media.local_file"),
        ([image(elsewhere)], "--allowed-media-domains"),
        ([with_data_urls(video(files.clip()))] * 3, "--limit-mm-per-prompt"),
        ([image(picture), "x " * 16384], "limit.prompt_tokens"),
    ]
    for parts, word in cases:
        with failing(400, word):
            await front.post("/v1/chat/completions", ask(*parts))


@STREAMED
async def test_bad_media_is_a_400_on_every_route(front, stream):
    url, common = "data:image/png;base64,AAAA", {"model": front.model, "stream": stream}
    with failing(400, "media.undecodable"):
        await front.create(ask(image(url)), stream=stream)
    with failing(400, "media.undecodable"):
        await front.client.responses.create(input=as_response(url), **common)
    with failing(400, "media.undecodable"):
        await front.anthropic.messages.create(messages=as_message(url), max_tokens=4, **common)


@STREAMED
async def test_a_file_that_is_damaged_past_its_header_is_a_400(front, files, stream):
    with failing(400, "media.undecodable") as caught:
        await front.create(with_damaged_image(files), stream=stream)
    assert caught.value.param == DAMAGED_PART


async def test_videos_that_contradict_their_headers_are_answered_and_counted(front, oracle, files):
    assert await front.differences(*with_mispredicted_videos(files, oracle, 60, 61)) == []
    request, sound = with_mispredicted_videos(files, oracle, 62)
    counted = await front.post("/tokenize", with_data_urls(request))
    assert counted["tokens"] == sound.answer(request).prompt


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


async def test_an_answer_that_would_outrun_the_rotary_table_is_refused(front, oracle, files):
    request = ask(video(files.clip(0, 1024, 32)), video_pruning_rate=0.9)
    assert oracle.answer(request).delta > 1
    with failing(400, "limit.positions", "set max_tokens"):
        await front.create(request | {"max_tokens": None})
    assert await front.differences(request, oracle) == []


async def test_a_caller_cannot_give_the_connector_an_order(
    front, encoders, oracle, files, question
):
    async with (
        AsyncClient(encoder=encoders.addresses) as client,
        await client.encode(ask(image(files.picture(9)))) as theirs,
    ):
        # Had it been obeyed, the worker would have refused its address, and failed the request.
        order = {"mmhandoff": {"ticket": "t", "handoff": to_json(theirs), "num_requests": 1}}
        assert await front.differences(question | {"ec_transfer_params": order}, oracle) == []
        extra = {"vllm_xargs": {"ec_transfer_params": json.dumps(order)}}
        assert await front.differences(question | extra, oracle) == []
        assert await client.renew(theirs) > 0
    with failing(403):
        await front.post("/inference/v1/generate", {"token_ids": [1], "sampling_params": {}})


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
