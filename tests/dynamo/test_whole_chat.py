"""Tools, schemas and the rest of sampling, on a tiny Qwen3-VL with its real chat template."""

import json

import jsonschema
import numpy as np
import pytest

from mmhandoff.client import AsyncClient
from tests.support import services
from tests.support.chats import ask, image, turn
from tests.support.fronts import SCHEMA, WEATHER, Front
from tests.support.oracle import TOLERANCE

MODEL = "tiny/real-template"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3_vl", "qwen3_vl")


@pytest.fixture(scope="module")
def addresses(model):
    with services.both(model.folder, "--device=cpu") as found:
        yield found


@pytest.fixture(scope="module")
async def front(cluster, addresses):
    async with cluster.serving(MODEL, addresses, "--dyn-tool-call-parser=hermes"):
        yield Front(cluster.openai, MODEL, reports_ids=False)


async def test_a_mixed_chat_gives_the_one_process_answer(front, model, files):
    assert await front.differences(files.mixed(), model.oracle) == []


async def test_a_tool_round_trip_has_the_prompt_that_transformers_renders(front, model, files):
    await front.check_tool_round_trip(files, model.oracle)


async def test_a_list_of_frames_is_a_video(front, model, files):
    await front.check_list_of_frames(files, model.oracle)


async def test_an_answer_obeys_a_schema(front, files):
    await front.check_schema(files)


async def test_a_required_call_is_made(front):
    request = ask("Weather?", tools=[WEATHER], max_tokens=300)
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    [choice] = (await front.create(request, **forced)).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


async def test_the_models_template_renders_every_part_of_a_chat(front, model, files):
    question = turn("user", image(files.picture()), "What is this?")
    begun = turn("assistant", "It is", ' "a\\ ')
    thought = turn("assistant", "a cat") | {"reasoning_content": "It has whiskers."}
    undescribed = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    unopened = {"add_generation_prompt": False, "tools": [WEATHER]}
    for name, (messages, fields) in {
        "reasoning that it leaves out": ([question, thought, turn("user", "Sure?")], {}),
        "a tool with no description": ([question], {"tools": [undescribed]}),
        "continued": ([question, begun], unopened | {"continue_final_message": True}),
        "not continued": ([question, begun], unopened),
    }.items():
        request = {"messages": messages, "max_tokens": 4} | fields
        assert await front.differences(request, model.oracle) == [], name


async def test_stop_tokens_and_lengths_count_the_models_tokens_and_not_the_cards(front, model):
    request = ask("What is", max_tokens=12)
    greedy = model.oracle.answer(request).token_ids

    async def answer(**fields):
        [choice] = (await front.create(request | fields, logprobs=True)).choices
        return [token.token_id for token in choice.logprobs.content], choice.finish_reason

    stop = greedy[3]
    assert await answer(stop_token_ids=[stop]) == (greedy[: greedy.index(stop) + 1], "stop")
    tokens, _ = await answer(stop_token_ids=[stop], min_tokens=6)
    assert len(tokens) > 6
    assert stop not in tokens[:6]


@pytest.mark.parametrize("count", [1, 3])
async def test_n_answers_and_their_likeliest_tokens_are_the_sdks(front, addresses, files, count):
    request = ask(image(files.picture()), max_tokens=6, n=2, temperature=1.5, seed=3)
    request |= {"logprobs": True, "top_logprobs": count, "repetition_penalty": 1.1}
    async with AsyncClient(**addresses) as client:
        expected = await client.chat(request).result()
    assert expected.choices[0].token_ids != expected.choices[1].token_ids

    answer = await front.create(request)
    assert answer.usage.completion_tokens == expected.usage.completion_tokens
    for choice, own in zip(answer.choices, expected.choices, strict=True):
        assert (choice.message.content, choice.finish_reason) == (own.text, own.finish_reason)
        assert tuple(token.token_id for token in choice.logprobs.content) == own.token_ids
        for token, likeliest in zip(choice.logprobs.content, own.top_logprobs, strict=True):
            listed = token.top_logprobs[:count]  # Dynamo adds the chosen token, if it is missing
            assert [bytes(each.bytes) for each in listed] == [each.piece for each in likeliest]
            logprobs = [[each.logprob for each in side] for side in (listed, likeliest)]
            assert np.allclose(*logprobs, 0, TOLERANCE)
