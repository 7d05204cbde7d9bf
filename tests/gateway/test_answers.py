"""Answers in OpenAI's shapes, as the official client reads them."""

import json
import shutil
from contextlib import asynccontextmanager
from functools import partial

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from mmhandoff.core import InternalError
from tests.support.chats import ask, image
from tests.support.fronts import SCHEMA, WEATHER
from tests.support.scripted import Scripted
from tests.support.services import here

ARGUMENTS = '{"city": "Zürich", "metric": true}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def model(tiny):
    return tiny("qwen3_vl", "qwen3_vl")


@pytest.fixture
def serving(model, endpoint):
    @asynccontextmanager
    async def start(engine=None, folder=model.folder):
        engine, prefill = engine or model.engine, {"model": str(folder)}
        async with (
            here(model.encoder, engine, prefill=prefill) as client,
            endpoint(client) as front,
        ):
            yield front

    return start


async def answer(front, request, stream):
    """Each message is validated, which the client does not do. Its own code joins the chunks."""
    if not stream:
        return ChatCompletion.model_validate((await front.create(request)).to_dict())
    state = ChatCompletionStreamState()
    async for chunk in await front.create(
        request, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
async def test_each_of_n_choices_is_what_its_seed_gives_alone(serving, model, files, stream):
    request = ask(image(files.picture()), "What?", temperature=1.5, seed=7, max_tokens=6)
    async with serving() as front:
        said = await answer(front, request | {"n": 3, "logprobs": True, "top_logprobs": 2}, stream)
    recommended = {"top_k": 20, "top_p": 0.8}
    alone = [model.oracle.answer(request | recommended | {"seed": seed}) for seed in (7, 8, 9)]
    assert [choice.message.content for choice in said.choices] == [each.text for each in alone]
    assert len({each.text for each in alone}) == 3
    assert said.usage.prompt_tokens == len(alone[0].prompt)
    assert said.usage.completion_tokens == sum(len(each.token_ids) for each in alone)
    for choice, expected in zip(said.choices, alone, strict=True):
        tokens = choice.logprobs.content
        assert [each.logprob for each in tokens] == pytest.approx(expected.logprobs, abs=1e-4)
        spelt = bytes(byte for each in tokens for byte in each.bytes).decode(errors="replace")
        assert spelt == model.oracle.processor.decode(expected.token_ids)
        assert all(len(each.top_logprobs) == 2 for each in tokens)
        assert all(each.top_logprobs[0].logprob >= each.logprob for each in tokens)


@both_ways
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
async def test_reasoning_and_calls_are_parsed(serving, model, stream, parallel, count):
    engine = Scripted(model.engine, f"<think>\nHmm.\n</think>\n\nLet me see.\n{CALL}\n{CALL}")
    async with serving(engine) as front:
        request = HELLO | {"tools": [WEATHER], "parallel_tool_calls": parallel}
        [choice] = (await answer(front, request, stream)).choices
        message = choice.message
        assert (message.content, message.reasoning_content) == ("Let me see.", "Hmm.")
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls]
        assert calls == [("weather", ARGUMENTS)] * count
        assert len({each.id for each in message.tool_calls}) == count
        assert choice.finish_reason == "tool_calls"

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
        engine.script = "It snows."
        request["messages"] = [*request["messages"], message.model_dump(), result]
        [choice] = (await answer(front, request, stream)).choices
        assert (choice.message.content, choice.finish_reason) == ("It snows.", "stop")


async def test_where_calls_cannot_be_parsed_it_says_so(serving, model, tmp_path):
    async with serving(Scripted(model.engine, CALL), folder=tmp_path) as front:
        with pytest.raises(openai.BadRequestError, match="cannot parse this model's tool calls"):
            await front.create(HELLO, tools=[WEATHER])
        for way_out in ({"parse_response": False}, {"tool_choice": "none"}):
            said = await front.create(HELLO | way_out, tools=[WEATHER])
            assert said.choices[0].message.content == CALL


class Place(pydantic.BaseModel):
    indoors: bool


class Visit(pydantic.BaseModel):
    place: Place  # its schema refers to $defs


@both_ways
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Visit"}}]
)
async def test_a_forced_call_obeys_its_tools_schema(serving, stream, choice):
    schemas = {"weather": SCHEMA, "Visit": Visit.model_json_schema()}
    request = HELLO | {"tools": [WEATHER, openai.pydantic_function_tool(Visit)], "max_tokens": 600}
    request |= {"tool_choice": choice, "parallel_tool_calls": False, "n": 6, "seed": 0}
    async with serving() as front:
        said = await answer(front, request | {"temperature": 2}, stream)
        [cut] = (await answer(front, request | {"max_tokens": 5, "n": 1}, stream)).choices
    functions = [each.function for c in said.choices for each in c.message.tool_calls]
    assert len(functions) == 6
    assert {each.name for each in functions} == (
        set(schemas) if choice == "required" else {"Visit"}
    )
    for each in functions:
        jsonschema.validate(json.loads(each.arguments), schemas[each.name])
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith("[")


async def test_a_pydantic_answer_can_be_sent_back(serving):
    async with serving() as front:
        parse = partial(front.client.chat.completions.parse, model="tiny", response_format=Visit)
        message = (await parse(**HELLO)).choices[0].message
        again = await parse(messages=[*HELLO["messages"], message, *HELLO["messages"]])
    assert isinstance(again.choices[0].message.parsed, Visit)


async def test_a_forced_tools_schema_may_have_an_id_and_its_faults_name_the_tools(serving):
    async def force(front, schema):
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        return await front.create(
            HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False
        )

    async with serving() as front:
        named = openai.pydantic_function_tool(Visit)["function"]["parameters"] | {"$id": "urn:x:a"}
        [call] = (await force(front, named)).choices[0].message.tool_calls
        assert Visit.model_validate_json(call.function.arguments)
        with pytest.raises(openai.BadRequestError, match="uniqueItems") as raised:
            await force(front, {"properties": {"a": {"type": "array", "uniqueItems": True}}})
        assert raised.value.param == "tools"


async def test_the_defaults_are_the_checkpoints_and_then_openais(serving, model, tmp_path):
    engine = Scripted(model.engine, "word " * 200)
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink()
    async with serving(engine, tmp_path) as front:
        said = await front.create(HELLO)
    assert said.usage.completion_tokens > 256
    assert engine.sampling.max_tokens == engine.context_tokens - said.usage.prompt_tokens
    assert (engine.sampling.temperature, engine.sampling.top_k) == (1, 0)

    engine.script = "Hi"
    async with serving(engine) as front:
        for fields, expected in [
            ({"temperature": None}, (0.7, 0.8, 20)),
            ({"temperature": 0.2, "top_k": -1}, (0.2, 0.8, 0)),
        ]:
            await front.create(HELLO | fields)
            given = engine.sampling
            assert (given.temperature, given.top_p, given.top_k) == expected


async def test_a_failure_in_the_middle_of_a_stream_is_its_last_event(serving, model):
    engine = Scripted(model.engine, "So far so good")
    engine.failure = InternalError("engine.not_finite", "as the test asked")
    async with serving(engine) as front:
        stream = await front.create(HELLO, stream=True)
        assert (await anext(stream)).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match=r"engine\.not_finite"):
            [chunk async for chunk in stream]
        with pytest.raises(openai.InternalServerError, match=r"engine\.not_finite"):
            await front.create(HELLO)


async def test_the_model_is_listed_and_no_other_is_served(serving):
    async with serving() as front:
        assert (await front.client.models.retrieve("tiny")).max_model_len == 16384
        with pytest.raises(openai.NotFoundError, match="'tiny' is"):
            await front.client.chat.completions.create(model="gpt-4o", **HELLO)
        with pytest.raises(openai.NotFoundError, match="/v1/embeddings is not served"):
            await front.client.embeddings.create(model="tiny", input="Hello")
