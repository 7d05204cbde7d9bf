"""The real Qwen3.5 template and Dynamo's parsers, round an engine that says what it is told to."""

import json
from types import SimpleNamespace

import openai
import pytest

from mmhandoff.adapters.interface import TemplateInputs
from mmhandoff.core.features import OF_ENGINES
from mmhandoff.core.sampling import Sampling
from tests.support import services
from tests.support.chats import ask, image, turn
from tests.support.fronts import SCHEMA, WEATHER, Front
from tests.support.scripted import Scripted

MODEL = "tiny/scripted"
ARGUMENTS = {"city": "Zürich", "metric": True}
JSON_CALL = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}\n</tool_call>"
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "<parameter=metric>\ntrue\n</parameter>\n</function>\n</tool_call>"
)

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Recording(Scripted):
    sampling_features = OF_ENGINES

    def generate(self, checked, rows, sampling):
        self.prompt = list(checked.handoff.token_ids)
        return super().generate(checked, rows, sampling)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3_5", "qwen3_5_think")


@pytest.fixture(scope="module")
def engine(model):
    return Recording(model.engine, "ready")


@pytest.fixture(scope="module")
async def addresses(model, engine):
    async with services.here(model.encoder, engine) as client:
        yield client.addresses


@pytest.fixture(scope="module")
async def front(cluster, addresses):
    parsers = "--dyn-tool-call-parser=qwen3_coder", "--dyn-reasoning-parser=qwen3"
    async with cluster.serving(MODEL, addresses, *parsers):
        yield Front(cluster.openai, MODEL, reports_ids=False)


async def parsed(front, request, stream):
    """For each answer: its reasoning, content, calls and finish reason."""
    request = request | {"max_tokens": 400}
    if stream:
        chunks = await front.create(request, stream=True)
        choices = [(each, each.delta) async for chunk in chunks for each in chunk.choices]
    else:
        choices = [(each, each.message) for each in (await front.create(request)).choices]
    answers = {}
    for choice, part in choices:
        so_far = answers.setdefault(choice.index, SimpleNamespace(thought="", text="", calls={}))
        so_far.thought += getattr(part, "reasoning_content", None) or ""
        so_far.text += part.content or ""
        so_far.reason = choice.finish_reason
        for number, call in enumerate(part.tool_calls or ()):
            whole = so_far.calls.setdefault(call.index if stream else number, ["", ""])
            whole[0] += call.function.name or ""
            whole[1] += call.function.arguments or ""
    return [
        (
            each.thought.strip(),
            each.text.strip(),
            [(name, json.loads(arguments)) for name, arguments in each.calls.values()],
            each.reason,
        )
        for each in answers.values()
    ]


@streamed_or_not
async def test_reasoning_that_the_prompt_opened_and_a_call_are_parsed(front, engine, files, stream):
    engine.script = f"It looks Swiss.\n</think>\n\nLet me see.\n\n{XML_CALL}"
    request = ask(image(files.picture()), "Weather?", tools=[WEATHER], n=2, temperature=1)
    expected = ("It looks Swiss.", "Let me see.", [("weather", ARGUMENTS)], "tool_calls")
    assert await parsed(front, request, stream) == [expected] * 2


@streamed_or_not
async def test_an_answer_is_content_unless_the_prompt_has_opened_reasoning(front, engine, stream):
    engine.script = text = json.dumps(ARGUMENTS)
    assert await parsed(front, ask("Where?"), stream) == [(text, "", [], "stop")]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    for request in (
        ask("Where? <think>", chat_template_kwargs={"enable_thinking": False}),
        ask("Where?", response_format={"type": "json_object"}),
        {"messages": [turn("user", "Where?"), turn("assistant", "In")], **continued},
    ):
        assert await parsed(front, request, stream) == [("", text, [], "stop")]


@streamed_or_not
async def test_a_forced_call_is_a_call_though_the_prompt_has_opened_reasoning(
    front, engine, stream
):
    engine.script = json.dumps(ARGUMENTS)
    forced = {"type": "function", "function": {"name": "weather"}}
    answers = await parsed(front, ask("Weather?", tools=[WEATHER], tool_choice=forced), stream)
    assert answers == [("", "", [("weather", ARGUMENTS)], "tool_calls")]
    assert json.loads(engine.sampling.json_schema) == SCHEMA


async def test_qwen3_vls_calls_and_reasoning_that_a_model_opens_are_parsed(cluster, tiny):
    model = tiny("qwen3_vl", "qwen3_vl")
    engine, name = Scripted(model.engine, "ready"), f"{MODEL}-json"
    parsers = {"DYN_TOOL_CALL_PARSER": "hermes", "DYN_REASONING_PARSER": "qwen3"}
    async with (
        services.here(model.encoder, engine) as client,
        cluster.serving(name, client.addresses, **parsers),
    ):
        front, request = Front(cluster.openai, name), ask("Weather?", tools=[WEATHER])
        for stream in (False, True):
            engine.script = f"<think>\nTwice.\n</think>\n\n{JSON_CALL}\n{JSON_CALL}"
            calls = [("weather", ARGUMENTS)] * 2
            assert await parsed(front, request, stream) == [("Twice.", "", calls, "tool_calls")]
            engine.script = "Snow."
            assert await parsed(front, request, stream) == [("", "Snow.", [], "stop")]


async def test_past_reasoning_and_arguments_reach_the_template(front, engine, model, files):
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    calling = {"role": "assistant", "content": None, "reasoning_content": "It looks Swiss."}
    calling["tool_calls"] = [{"id": "a", "type": "function", "function": function}]
    request = ask(image(files.picture()), "Weather?", tools=[WEATHER])
    request["messages"] += [calling, {"role": "tool", "tool_call_id": "a", "content": "Snow"}]
    prompts = set()
    for arguments in ({}, {"enable_thinking": False}, {"add_vision_id": True}):
        request["chat_template_kwargs"] = arguments
        await front.create(request)
        assert engine.prompt == model.oracle.inputs(request)["input_ids"][0].tolist()
        assert "<think>\nIt looks Swiss.\n</think>" in engine.tokenizer.decode(engine.prompt)
        prompts.add(tuple(engine.prompt))
    assert len(prompts) == 3


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"chat_template_kwargs": {"thinking_mode": "adaptive"}}, {"thinking_mode": "adaptive"}),
        ({"chat_template_kwargs": {"a": 'é\n\x001\u200b\\u{1}"\n    ctx: {', "b": {}}}, None),
        ({"chat_template_kwargs": {"a": [1, -2.5, 1e300, None, {"b: None,": [False]}]}}, None),
    ],
)
async def test_any_template_argument_arrives_as_it_was_written(
    front, model, monkeypatch, fields, expected
):
    seen, lay_out = [], model.encoder.lay_out_chat

    def note(turns, inputs):
        seen.append(inputs.arguments)
        return lay_out(turns, TemplateInputs())

    await front.create(ask("Hello"))  # after which the worker asks for no layouts of its own
    monkeypatch.setattr(model.encoder, "lay_out_chat", note)
    await front.create(ask("Hello", **fields))
    assert seen[-1] == (expected or fields["chat_template_kwargs"])


async def test_every_sampling_field_reaches_the_engine_as_it_was_written(front, engine):
    engine.script = "{}"
    fields = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 4}
    fields |= {"frequency_penalty": 0.3, "presence_penalty": -0.2, "repetition_penalty": 1.1}
    fields |= {"max_tokens": 9, "min_tokens": 2, "stop": ("x",), "stop_token_ids": (7, 300)}
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    await front.create(ask("Hello", **fields, response_format=form, skip_special_tokens=False))
    schema = json.dumps(SCHEMA, ensure_ascii=False)
    assert engine.sampling == Sampling(**fields, json_schema=schema, keep_special_tokens=True)

    await front.create(ask("Hello", ignore_eos=True, response_format={"type": "json_object"}))
    schema = '{"type": "object"}'
    assert engine.sampling == Sampling(max_tokens=4, ignore_eos=True, json_schema=schema)


async def test_dynamo_drops_what_the_manual_says_that_it_drops(front, engine):
    await front.create(ask("Hello", logit_bias={"7": 5}, ignore_eos=True, stop=["x"]))
    assert engine.sampling == Sampling(max_tokens=4, ignore_eos=True)


async def test_an_unread_argument_is_refused_only_if_it_was_in_the_first_release(
    front, engine, model
):
    request = ask("Hello", chat_template_kwargs={"enable_thinking": False})
    await front.create(ask("Hello", chat_template_kwargs={"enable_thinking": False, "other": 1}))
    assert engine.prompt == model.oracle.inputs(request)["input_ids"][0].tolist()
    with pytest.raises(openai.BadRequestError, match="has no argument 'documents'"):
        await front.create(ask("Hello", chat_template_kwargs={"documents": [{"text": "x"}]}))
