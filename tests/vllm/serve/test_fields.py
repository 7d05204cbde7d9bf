"""Each field and part of a request is honoured, or refused by name."""

import json

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core.envelope import to_json
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import WEATHER, as_message, as_response, with_data_urls
from tests.support.misleading import DAMAGED_PART, with_damaged_image
from tests.support.services import eventually
from tests.vllm.served import failing

STREAMED = pytest.mark.parametrize("stream", [False, True])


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
        ([{"type": "audio_url", "audio_url": {"url": picture}}], "is audio, but"),
        ([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}], "is audio"),
        ([{"type": "audio_embeds", "audio_embeds": "AAAA"}], "audio_embeds"),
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


async def test_the_encoder_logs_a_callers_request_id_if_it_is_fit_for_a_log(
    front, question, encoders
):
    for given in ("not fit", "ticket-7"):
        await front.create(question, extra_headers={"X-Request-Id": given})
    await eventually(lambda: "request_id=ticket-7" in encoders.log.read_text())
    assert "not fit" not in encoders.log.read_text()
