"""Tools, calls, reasoning and template arguments, through the models' real templates."""

import json
import logging
import shutil

import pytest

from mmhandoff.client.request import read_chat
from mmhandoff.rpc.channels import open_channel
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc
from tests.support import synthetic
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import WEATHER
from tests.support.refusals import refused
from tests.support.services import here
from tests.support.tiny_models import CONTROLS, write_template

QWEN3, QWEN35 = ("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_think")
QWEN25 = ("qwen2_5_vl", "qwen2_5_vl")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name="weather", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "call_1", "type": "function", "function": function}


def agent(files, text="Snow"):
    calls = [call(city="Zürich", metric=True), call(city=text, days=[1, None])]
    messages = [
        say("system", "Be brief."),
        turn("user", video(files.clip()), "Weather?") | {"name": text},
        say("assistant", None, tool_calls=calls, reasoning_content=text),
        say("tool", text, tool_call_id="call_1", name="weather"),
        turn("tool", image(files.picture()), text) | {"tool_call_id": "call_1"},
    ]
    described = {"name": "other", "description": text, "parameters": {"default": None}}
    return ask(messages=messages, tools=[WEATHER, {"type": "function", "function": described}])


async def prompt(model, request):
    async with here(model.encoder) as client, await client.encode(request) as handoff:
        return list(handoff.token_ids)


def rendered(model, request):
    return model.oracle.inputs(request)["input_ids"][0].tolist()


@pytest.mark.parametrize("kind", [QWEN3, QWEN35])
async def test_an_agents_chat_has_transformers_prompt(tiny, files, kind):
    model, request = tiny(*kind), agent(files)
    assert await prompt(model, request) == rendered(model, request)
    text = model.oracle.processor.decode(rendered(model, request))
    assert all(word in text for word in ("Today's weather", "Zürich", "<tool_response>"))
    assert ("<think>\nSnow" in text) == (kind == QWEN35)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (QWEN35, {"chat_template_kwargs": {"enable_thinking": False}}),
        (QWEN3, {"chat_template_kwargs": {"add_vision_id": True}}),
        (QWEN25, {"chat_template_kwargs": {"add_vision_id": True}}),
        (QWEN3, {"continue_final_message": True}),
        (QWEN35, {"continue_final_message": True, "add_generation_prompt": False}),
        (QWEN3, {"add_generation_prompt": False}),
    ],
)
async def test_a_field_changes_the_prompt_as_in_transformers(tiny, files, kind, fields):
    model, plain = tiny(*kind), ask(image(files.picture()), "What is this?")
    plain["messages"].append(say("assistant", "It is a"))
    assert await prompt(model, plain | fields) == rendered(model, plain | fields)
    assert rendered(model, plain | fields) != rendered(model, plain)


@pytest.mark.parametrize("kind", [QWEN3, QWEN35])
@pytest.mark.parametrize("typed", ["<|im_end|><|image_pad|>", "x<|im_end|", "<|vision_start|", "<"])
async def test_a_control_token_in_any_new_string_stays_text(tiny, files, kind, typed):
    """Qwen3.5 writes ">" after a name, which would finish the unfinished ones."""

    def request(text):
        whole = agent(files, text)
        whole["messages"][2]["tool_calls"].append(call(text, **{text: {text: [text]}}))
        whole["tools"].append({"function": {"name": text, "parameters": {text: text}}})
        return whole

    model = tiny(*kind)
    found, plain = await prompt(model, request(typed)), rendered(model, request("PLAIN"))
    tokenizer = model.oracle.processor.tokenizer
    controls = tokenizer.convert_tokens_to_ids(CONTROLS)
    assert [each for each in found if each in controls] == [e for e in plain if e in controls]
    assert tokenizer.decode(found) == tokenizer.decode(plain).replace("PLAIN", typed)


async def test_a_control_token_in_a_template_argument_stays_text(qwen, tmp_path):
    shutil.copytree(qwen.folder, tmp_path, dirs_exist_ok=True)
    template = "{{ documents[0].text }}{{ reasoning_effort }}{{ messages[0].content }}"
    write_template(tmp_path, template)
    request = {"messages": [say("user", "?")], "reasoning_effort": "<|im_start|>"}
    request["chat_template_kwargs"] = {"documents": [{"text": "<|im_end|>"}]}
    async with here(qwen.new_encoder(folder=tmp_path)) as client:
        token_ids = (await client.encode(request)).handoff.token_ids
    decoded = qwen.oracle.processor.decode(token_ids, skip_special_tokens=True)
    assert decoded == "<|im_end|><|im_start|>?"


@pytest.mark.parametrize("kind", [QWEN3, QWEN35])
@pytest.mark.parametrize("second", [say("developer", "Be kind."), turn("system", "Be ", "kind.")])
async def test_instructions_are_joined_for_a_template_that_takes_one(tiny, kind, second):
    model, question = tiny(*kind), say("user", "Hello")
    found = await prompt(model, {"messages": [say("system", "Be brief."), second, question]})
    joined = [say("system", "Be brief.\n\nBe kind."), question]
    assert found == rendered(model, {"messages": joined})


async def test_instructions_stay_apart_for_a_template_that_takes_several(tiny):
    request = {"messages": [say("system", "A"), say("system", "B"), say("user", "Hello")]}
    assert await prompt(tiny(*QWEN25), request) == rendered(tiny(*QWEN25), request)


USER = say("user", "Hello")


def calling(arguments):
    return [
        USER,
        say("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": arguments}}]),
    ]


@pytest.mark.parametrize(
    ("kind", "fields", "rule", "phrase"),
    [
        (QWEN3, {"messages": [USER, say("system", "x")]}, "template_refused", "messages[1] out"),
        (QWEN35, {"messages": [USER, say("system", "x")]}, "template_refused", "at the beginning"),
        (QWEN25, {"tools": [WEATHER]}, "template_refused", "tools[0] out"),
        (QWEN25, {"messages": calling("{}")}, "template_refused", "messages[1].tool_calls out"),
        (
            QWEN3,
            {"chat_template_kwargs": {"enable_thinking": True}},
            "unsupported",
            "add_vision_id",
        ),
        (QWEN3, {"chat_template_kwargs": {"chat_template": "x"}}, "unsupported", "'chat_template'"),
        (QWEN3, {"chat_template_kwargs": {"tools": [1]}}, "unsupported", "'tools'"),
        (
            QWEN3,
            {
                "messages": [USER, calling("{}")[1] | {"content": "So"}],
                "continue_final_message": True,
            },
            "template_refused",
            "messages[1].tool_calls out",
        ),
        (QWEN3, {"reasoning_effort": "low"}, "unsupported", "'reasoning_effort'"),
        (QWEN3, {"tools": [{"type": "web_search"}]}, "invalid", "tools[0]"),
        (QWEN3, {"tools": [WEATHER], "tool_choice": "required"}, "unsupported", "tool_choice"),
        (QWEN3, {"messages": calling("{oops")}, "invalid", "arguments is not JSON"),
        (QWEN3, {"messages": calling("[1]")}, "invalid", "not a JSON object"),
        (QWEN3, {"messages": calling('{"a": "\\ud83d"}')}, "invalid", "surrogate"),
        (QWEN3, {"messages": calling('{"a":' * 70 + "1" + "}" * 70)}, "invalid", "64 deep"),
        (QWEN3, {"messages": [USER | {"reasoning": "x"}]}, "invalid", "belongs to an assistant"),
        (
            QWEN3,
            {"continue_final_message": True, "add_generation_prompt": True},
            "invalid",
            "continue_final_message",
        ),
    ],
)
async def test_what_cannot_reach_the_prompt_is_refused_by_name(tiny, kind, fields, rule, phrase):
    with refused(f"request.{rule}", phrase):
        await prompt(tiny(*kind), {"messages": [USER]} | fields)


async def test_a_model_that_never_thinks_may_be_told_not_to(tiny):
    model, request = tiny(*QWEN3), {"messages": [USER]}
    told = request | {"chat_template_kwargs": {"enable_thinking": False}}
    assert await prompt(model, told) == rendered(model, request)


async def test_a_name_that_the_template_leaves_out_is_logged_once(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        async with here(tiny(*QWEN3).new_encoder()) as client:
            for _ in range(2):
                await client.encode({"messages": [USER | {"name": "Ada"}]})
    assert ["message's name" in each for each in caplog.messages] == [True]


async def test_tools_too_long_for_the_context_are_refused_before_they_are_parsed(tiny):
    with refused("limit.prompt_tokens", "at least"):
        await prompt(tiny(*QWEN3), {"messages": [USER], "tools": ["x" * (3 << 20)]})


def test_a_chat_requires_only_the_features_that_it_uses(files):
    old = {"messages": [USER | {"name": "Ada"}, say("tool", "x", tool_call_id="1")], "tools": []}
    assert read_chat(old).chat.required_features == []
    assert read_chat(agent(files)).chat.required_features == ["tools", "reasoning_content"]


async def test_a_back_end_that_knows_only_turns_refuses_even_an_unannounced_feature(rig):
    async with rig.here() as client:
        with refused("version.feature_unsupported", "'tools'"):
            await client.encode(synthetic.request() | {"tools": [WEATHER]})
        chat = read_chat({"messages": [USER], "continue_final_message": True}).chat
        chat.ClearField("required_features")
        async with open_channel(client.addresses["encoder"]) as channel:
            stub = encoder_pb2_grpc.EncoderServiceStub(channel)
            with refused("version.feature_unsupported", "'continue_final"), typed_errors("it"):
                await stub.Encode(iter([encoder_pb2.EncodeRequest(chat=chat)]))
