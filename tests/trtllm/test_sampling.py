"""Sampling options through the prefill service, against their definitions."""

import json
import shutil
import threading

import jsonschema
import numpy as np
import pytest
from transformers import GenerationConfig

from mmhandoff.core import features
from tests.support.chats import ask, image
from tests.support.greedy import greedy_answer
from tests.support.oracle import TOLERANCE
from tests.support.refusals import refused
from tests.support.services import eventually, here
from tests.trtllm.prompts import TRANSCEIVER

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
SECOND_END = 70


@pytest.fixture
def engine(trt, model, tmp_path):
    """Its checkpoint has two end tokens, as Qwen's have."""
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    GenerationConfig(eos_token_id=[model.oracle.end, SECOND_END]).save_pretrained(tmp_path)
    return trt.prefill_back_end({"folder": tmp_path}, guided_decoding_backend="llguidance")


@pytest.fixture
def question(files):
    return ask(image(files.picture()), "What is this?", max_tokens=12)


def obeying(schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"response_format": form, "max_tokens": 60}


async def test_options_choose_tokens_as_defined(client, model, question):
    end, request = model.oracle.end, question | {"top_logprobs": 3}
    plain = model.oracle.answer(question).token_ids
    cases = [
        {},
        {"frequency_penalty": -2},
        {"presence_penalty": -2, "max_tokens": 11},
        {"repetition_penalty": 0.5},
        {"logit_bias": {plain[0]: -100}},
        {"logit_bias": {end: 100}, "ignore_eos": True},
        {"logit_bias": {end: 100}, "min_tokens": 3},
        {"logit_bias": {SECOND_END: 100}, "min_tokens": 3},
        {"stop_token_ids": [plain[1]]},
        {"stop_token_ids": [plain[2]], "max_tokens": 3},
        {"stop_token_ids": [plain[3]], "ignore_eos": True},
        {"stop_token_ids": [plain[0], plain[4]], "min_tokens": 2},
    ]
    seen = set()
    for options in cases:
        [answer] = (await client.chat(request | options).result()).choices
        expected = greedy_answer(model.oracle, request | options, [end, SECOND_END], barred=[end])
        assert list(answer.token_ids) == expected.token_ids, options
        assert answer.finish_reason == expected.finish_reason, options
        # As the manual says, the engine takes log-probs after these options.
        logprobs = expected.adjusted
        assert answer.logprobs == pytest.approx(expected.chosen(logprobs), abs=TOLERANCE)
        top = np.array([[one[:2] for one in at] for at in answer.top_logprobs])
        np.testing.assert_array_equal(top[..., 0], logprobs.topk(3).indices)
        np.testing.assert_allclose(top[..., 1], logprobs.topk(3).values, 0, TOLERANCE)
        seen.add(answer.token_ids)
    assert len(seen) == len(cases)


async def test_an_end_that_the_engine_was_told_to_pass_aborts_its_request(client, engine, question):
    options = {"logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": True}
    engine._llm.gate = threading.Semaphore(1)
    assert (await client.chat(question | options).result()).token_ids == (9,)
    await eventually(engine._llm.requests[0].output.aborted)


async def test_such_an_end_leaves_nothing_for_a_decode_worker(trt, question):
    engine = trt.prefill_back_end(context_only=True, **TRANSCEIVER)
    async with here(trt.encoder_back_end(), engine) as client:
        options = {"logit_bias": {9: 100}, "stop_token_ids": [9]}
        answer = await client.chat(question | options).result()
    assert (answer.finish_reason, answer.extensions) == ("stop", {})


async def test_min_p_cuts_tokens_far_less_likely_than_the_likeliest(client, question):
    request = question | {"ignore_eos": True, "seed": 1, "top_logprobs": 1}

    async def lowest_share(**options):
        [answer] = (await client.chat(request | options).result()).choices
        best = [at[0].logprob for at in answer.top_logprobs]
        return np.exp(np.subtract(answer.logprobs, best).min())

    assert await lowest_share() < 0.5 <= await lowest_share(min_p=0.5) < 1


async def test_an_answer_obeys_its_schema_and_ends_with_it(client, question):
    options = obeying(SCHEMA) | {"ignore_eos": True, "top_logprobs": 20}
    [answer] = (await client.chat(question | options).result()).choices
    assert answer.finish_reason == "stop"
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert 0 < len(answer.top_logprobs[0]) < 20


async def test_bad_options_fail_alone(client, question):
    with refused("sampling.invalid", "JSON schema", "colour"):
        await client.chat(question | obeying({"type": "colour"})).result()
    with refused("sampling.invalid", "min_tokens", "response_format"):
        await client.chat(question | obeying(SCHEMA) | {"min_tokens": 50}).result()
    assert (await client.chat(question | {"repetition_penalty": 1e-300}).result()).token_ids


PENALTIES = {"frequency_penalty", "presence_penalty", "repetition_penalty"}
OF_THE_SAMPLER = {*PENALTIES, "min_p", "logit_bias", "min_tokens", "top_logprobs"}


@pytest.mark.parametrize(
    ("version", "arguments", "lacking"),
    [
        ("1.3.0rc25", {}, set()),
        ("1.4.0rc4", {"guided_decoding_backend": None}, {"response_format"}),
        ("1.3.0rc20", {}, {*PENALTIES, "min_p"}),
        ("1.3.0rc25", {"sampler_type": "TRTLLMSampler"}, OF_THE_SAMPLER),
        ("1.3.0rc25", {"speculative_config": {"decoding_type": "MTP"}}, OF_THE_SAMPLER),
    ],
)
def test_an_engine_offers_only_what_it_honours(trt, version, arguments, lacking):
    trt.package.__version__ = version
    engine = trt.prefill_back_end(**{"guided_decoding_backend": "xgrammar"} | arguments)
    assert set(features.OF_ENGINES) - set(engine.sampling_features) == lacking
