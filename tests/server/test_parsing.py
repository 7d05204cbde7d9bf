"""What the service does with any engine's tokens. A scripted engine gives the tokens."""

import json
import shutil
import sys
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmhandoff.core import MMHandoffError
from tests.support import services
from tests.support.chats import ask
from tests.support.scripted import Scripted

PARAMETERS = {"city": {"type": "string"}, "days": {"type": "integer"}}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = ("weather", '{"city": "Zürich", "days": 2}')
AS_JSON = f'<tool_call>\n{{"name": "weather", "arguments": {CALL[1]}}}\n</tool_call>'
AS_XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@asynccontextmanager
async def scripted(model, folder=None):
    engine, prefill = Scripted(model.engine), {"model": str(folder or model.folder)}
    async with services.here(model.encoder, engine, prefill=prefill) as client:

        async def says(script, **fields):
            """(text, reasoning, calls)"""
            engine.script = script
            body = ask("Hi", max_tokens=999, parse_response=True, tools=TOOLS) | fields
            client.last = await client.chat(body).result()
            [said] = {(c.text, c.reasoning, c.tool_calls) for c in client.last.choices}
            return said[0], said[1], list(said[2])

        client.says = says
        yield client


@pytest.fixture(scope="module")
async def qwen3(tiny):
    async with scripted(tiny("qwen3_vl", "qwen3_vl")) as client:
        yield client


@pytest.fixture(scope="module")
async def qwen3_5(tiny):
    async with scripted(tiny("qwen3_5", "qwen3_5_think")) as client:
        yield client


def continuing(text):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True}


async def test_json_calls_and_reasoning_are_taken_out_of_each_answer(qwen3):
    script = f"<think>\nOne.\n\nTwo.\n</think>\n\nLet me look.\n{AS_JSON}\n{AS_JSON}\n"
    assert await qwen3.says(script, n=2) == ("Let me look.", "One.\n\nTwo.", [CALL, CALL])
    assert await qwen3.says(script, parse_response=False) == (script, "", [])


async def test_xml_calls_are_typed_by_the_tool_after_a_think_that_the_prompt_opened(qwen3_5):
    script = f"Hmm.\n</think>\n\n{AS_XML}\n{AS_XML}"
    assert await qwen3_5.says(script) == ("", "Hmm.", [CALL, CALL])
    assert await qwen3_5.says("Hmm.") == ("", "Hmm.", [])
    assert await qwen3_5.says("Hmm.", **NO_THINKING) == ("Hmm.", "", [])


async def test_xml_arguments_follow_references_and_keep_their_white_space(qwen3_5):
    place = {"type": "object", "properties": {"near": {"$ref": "#/$defs/place"}}}
    cases = {
        "nested": ({"$ref": "#/$defs/place"}, {"city": "Oslo"}),
        "optional": ({"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}, {}),
        "listed": ({"enum": [1, 2]}, 2),
        "combined": ({"allOf": [{"type": "integer"}]}, 3),
        "circular": ({"$ref": "#/properties/circular"}, "x"),
        "digits": ({"enum": ["1", "2"]}, "2"),
        "code": ({"type": "string"}, "    return 1\n"),
    }
    schema = {"properties": {key: cases[key][0] for key in cases}, "$defs": {"place": place}}
    values = {key: cases[key][1] for key in cases}
    written = "".join(
        f"<parameter={key}>\n{each if isinstance(each, str) else json.dumps(each)}\n</parameter>\n"
        for key, each in values.items()
    )
    script = f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    _, _, [call] = await qwen3_5.says(script, tools=tools, **NO_THINKING)
    assert json.loads(call.arguments) == values


async def test_a_tag_in_the_middle_of_an_answer_opens_no_reasoning(qwen3, qwen3_5):
    text = "Use the <think> tag like <think>this</think> one."
    assert await qwen3.says(text) == (text, "", [])
    assert await qwen3_5.says(f"a</think>\n\n{text}") == (text, "a", [])
    assert await qwen3.says(f"\n<think>a</think>{text}") == (f"\n{text}", "a", [])


async def test_a_schemas_json_is_text_even_after_an_open_think(qwen3_5):
    said = await qwen3_5.says('{"a": 1}', response_format={"type": "json_object"})
    assert said == ('{"a": 1}', "", [])


async def test_text_and_reasoning_are_streamed_before_the_answer_ends(qwen3):
    await qwen3.says("<think>ab</think>cd")
    stream = qwen3.chat(ask("Hi", max_tokens=99, parse_response=True))
    sent = [(each.reasoning, each.text) async for each in stream if each.reasoning or each.text]
    assert sent == [("a", ""), ("b", ""), ("", "c"), ("", "d")]


@pytest.mark.parametrize("fields", [{"tools": None}, {"tool_choice": "none"}])
async def test_without_tools_a_call_stays_text(qwen3, fields):
    said = await qwen3.says(f"<think>a</think>b\n{AS_JSON}", **fields)
    assert said == (f"b\n{AS_JSON}", "a", [])


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        "3",
        '{"name": "weather", "arguments": {',
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["weather"], "arguments": {}}',
        '{"name": "weather", "arguments": 3}',
        '{"name": "weather", "parameters": {"days": 3}}',
        '{"name": "weather", "arguments": {"days": NaN}}',
        r'{"name": "weather", "arguments": {"city": "\ud800"}}',
    ],
)
async def test_a_malformed_call_is_text_and_the_next_is_still_read(qwen3, body):
    text = f"So:\n<tool_call>\n{body}\n</tool_call>"
    assert await qwen3.says(f"{text}\n{AS_JSON}") == (text, "", [CALL])


async def test_a_call_with_a_broken_parameter_is_text_rather_than_a_call_without_it(qwen3_5):
    broken = AS_XML.replace("2\n</parameter>", "2")
    assert await qwen3_5.says(broken, **NO_THINKING) == (broken, "", [])


@pytest.mark.parametrize("missing", [1, 2, 12, 40])
async def test_a_call_that_is_cut_off_is_text(qwen3, qwen3_5, missing):
    for client, call, fields in ((qwen3, AS_JSON, {}), (qwen3_5, AS_XML, NO_THINKING)):
        await client.says(call, **fields)
        fields = fields | {"max_tokens": len(client.last.token_ids) - 1 - missing}
        text, _, _ = await client.says(call, parse_response=False, **fields)
        assert text and text != call
        assert await client.says(call, **fields) == (text, "", [])


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*" \n<é🙂a{", "<tool", "<thin", "</think>", "</tool_call>"])))
async def test_plain_content_is_unchanged(qwen3, parts):
    assert await qwen3.says(text := "".join(parts)) == (text, "", [])


@pytest.mark.parametrize("begun", ["It is", "It is ", "1 <", "word " * 40, "a\n\n<t"])
async def test_a_continued_message_is_not_sent_again(qwen3, begun):
    assert await qwen3.says(" 2 ", **continuing(begun)) == (" 2 ", "", [])
    assert await qwen3.says("", **continuing(begun)) == ("", "", [])


async def test_a_checkpoints_own_template_wins_and_may_use_special_tokens(tiny, tmp_path):
    model = tiny("qwen3_vl", "qwen3_vl")
    folder = shutil.copytree(model.folder, tmp_path / "own")
    thinking = {"open": "<|box_start|>", "close_pattern": r"<\|box_end\|>"}
    template = {"start_anchor": "assistant\n", "fields": {"thinking": thinking, "content": {}}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"response_template": template}))
    async with scripted(model, folder) as client:
        said = await client.says("<|box_start|>a<|box_end|><think>b<|quad_start|>")
    assert said == ("<think>b", "a", [])


@pytest.mark.parametrize(
    ("model_type", "template", "hidden"),
    [
        ("smolvlm", None, {}),
        ("qwen3_vl", {"fields": {}}, {}),
        ("qwen3_vl", None, {"mmhandoff.adapters.models.response": None}),
    ],
    ids=["no template", "a wrong template", "no parser"],
)
async def test_parsing_is_refused_where_it_cannot_be_done(
    qwen, tmp_path, model_type, template, hidden
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"response_template": template}))
    with patch.dict(sys.modules, hidden):
        async with scripted(qwen, tmp_path) as client:
            with pytest.raises(MMHandoffError, match="'parse_response'") as caught:
                await client.says("a", tools=None)
    assert caught.value.rule == "version.feature_unsupported"


async def test_special_tokens_are_written_on_request_but_not_the_one_that_ends_it(qwen3):
    script = "<|box_start|>(1,2)<|box_end|>"
    for parses in (True, False):
        assert await qwen3.says(script, parse_response=parses) == ("(1,2)", "", [])
        kept = await qwen3.says(script, parse_response=parses, skip_special_tokens=False)
        assert kept == (script, "", [])


async def test_a_call_or_reasoning_that_the_prompt_began_is_finished(qwen3):
    assert await qwen3.says(AS_JSON[20:], **continuing(AS_JSON[:20])) == ("", "", [CALL])
    assert await qwen3.says("oops", **continuing(AS_JSON[:20])) == ("oops", "", [])
    assert await qwen3.says(" Done.", **continuing(AS_JSON)) == ("Done.", "", [])
    assert await qwen3.says(" b</think>c", **continuing("<think>a")) == ("c", " b", [])
