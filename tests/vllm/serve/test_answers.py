"""Every route, through the official clients, against transformers in one process."""

import asyncio
from functools import partial

import pytest

from tests.support import services
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import WEATHER, as_message, as_response, with_data_urls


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
