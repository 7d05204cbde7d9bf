"""The built-in engine's sampling options, through the real services."""

import json
import shutil
from unittest.mock import patch

import jsonschema
import numpy as np
import pytest
import torch

from mmhandoff.adapters.transformers.language import LanguageModel
from mmhandoff.core import features
from tests.support import services
from tests.support.chats import ask, image
from tests.support.oracle import TOLERANCE, differences
from tests.support.refusals import refused

DRAWN = {"temperature": 1.0, "seed": 3}
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dög"]}, "note": {"type": "string", "maxLength": 6}},
    "required": ["kind", "note"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
async def client(qwen):
    engine = qwen.new_engine(prefix_cache_bytes=1 << 24)
    async with services.here(qwen.encoder, engine) as client:
        yield client


@pytest.fixture(scope="module")
def body(files):
    return ask("What is in this image?", image(files.picture()), max_tokens=16)


@pytest.fixture(scope="module")
def end(qwen):
    return qwen.engine.tokenizer.token_to_id("<|im_end|>")


def generated(qwen, body, **options):
    """By transformers' `generate`."""
    return qwen.oracle.generate({**qwen.oracle.inputs(body), **options}, body)


def obeying(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


async def test_the_built_in_engine_offers_every_option(client):
    assert set(features.OF_ENGINES) <= set((await client.prefill_info()).info.features)


@pytest.mark.parametrize("drawing", [{}, DRAWN], ids=["greedy", "drawn"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"logit_bias": {"7": 5, "9": 4.5}}, {"sequence_bias": {(7,): 5.0, (9,): 4.5}}),
    ],
)
async def test_a_penalty_or_bias_gives_what_generate_does(
    qwen, client, body, drawing, ours, theirs
):
    body = body | drawing
    answer = await client.chat(body | ours).result()
    assert not differences(answer, generated(qwen, body, **theirs))
    assert "token_ids" in differences(answer, generated(qwen, body))


async def test_min_p_gives_what_generate_does(qwen, client, body):
    body = body | DRAWN | {"top_p": 0.9}
    answer = await client.chat(body | {"min_p": 0.3}).result()
    assert not differences(answer, generated(qwen, body, min_p=0.3))
    assert "token_ids" in differences(answer, generated(qwen, body))


async def test_frequency_and_presence_count_only_the_answers_tokens(qwen, client, body):
    def by_formula(frequency, presence, start):
        def penalise(ids, scores):
            counts = torch.bincount(ids[0, start:], minlength=scores.shape[1])
            return scores - frequency * counts - presence * (counts > 0)

        return generated(qwen, body, logits_processor=[penalise])

    answer = await client.chat(body | {"frequency_penalty": 0.7, "presence_penalty": -2}).result()
    start = answer.usage.prompt_tokens
    assert not differences(answer, by_formula(0.7, -2, start))
    for wrong in ((0.7, -2, 0), (0, -2, start), (0.7, 0, start), (-2, 0.7, start)):
        assert "token_ids" in differences(answer, by_formula(*wrong))


async def test_top_logprobs_are_the_models_own_whatever_the_options(qwen, client, body):
    options = {"top_logprobs": 5, "logit_bias": {"7": 100}, "max_tokens": 1}
    [choice] = (await client.chat(body | DRAWN | options).result()).choices
    with torch.inference_mode():
        wanted = qwen.oracle.model(**qwen.oracle.inputs(body)).logits[0, -1].log_softmax(-1)
    ids, logprobs, _ = zip(*choice.top_logprobs[0], strict=True)
    assert choice.token_ids == (7,) and list(ids) == wanted.topk(5).indices.tolist()
    assert np.allclose([*logprobs, *choice.logprobs], wanted[[*ids, 7]], 0, TOLERANCE)


async def test_pieces_join_to_the_text(client, body):
    options = {"logprobs": True, "skip_special_tokens": False}
    [choice] = (await client.chat(body | options).result()).choices
    assert b"".join(choice.pieces).decode(errors="replace") == choice.text
    assert len(choice.pieces) == 16 and not choice.top_logprobs
    assert not (await client.chat(body).result()).choices[0].pieces


async def test_min_tokens_and_ignore_eos_put_off_the_end(qwen, client, body, end):
    eager = body | {"logit_bias": {end: 100}}
    assert (await client.chat(eager).result()).token_ids == (end,)
    answer = await client.chat(eager | {"min_tokens": 3}).result()
    wanted = generated(qwen, body, sequence_bias={(end,): 100.0}, min_new_tokens=3)
    assert not differences(answer, wanted)
    assert (len(answer.token_ids), answer.finish_reason) == (4, "stop")
    answer = await client.chat(eager | {"ignore_eos": True}).result()
    assert (answer.token_ids, answer.finish_reason) == ((end,) * 16, "length")


async def test_a_stop_token_ends_the_answer_and_is_not_in_its_text(qwen, client, body):
    letter = qwen.engine.tokenizer.token_to_id("a")
    body = body | {"logit_bias": {letter: 100}, "stop_token_ids": [letter], "ignore_eos": True}
    answer = await client.chat(body).result()
    assert (answer.token_ids, answer.text, answer.finish_reason) == ((letter,), "", "stop")
    answer = await client.chat(body | {"min_tokens": 2}).result()
    assert answer.token_ids.index(letter) == 2 == len(answer.token_ids) - 1


async def test_a_stop_string_waits_for_min_tokens(qwen, client, body):
    bias = {qwen.engine.tokenizer.token_to_id("a"): 100}
    answer = await client.chat(body | {"logit_bias": bias, "stop": "a", "min_tokens": 3}).result()
    assert (answer.text, answer.finish_reason) == ("aaa", "stop")


async def test_the_tokenizers_end_token_ends_an_answer_too(qwen, body, end, tmp_path):
    folder = shutil.copytree(qwen.folder, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = end - 1
    (folder / "config.json").write_text(json.dumps(config))
    async with services.here(qwen.encoder, qwen.new_engine(folder=folder)) as client:
        for token in (end, end - 1):
            answer = await client.chat(body | {"logit_bias": {token: 100}}).result()
            assert (answer.token_ids, answer.finish_reason) == ((token,), "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1e-300, "temperature": 1e-5},
        {"repetition_penalty": 1e99, "temperature": 1},
        {"temperature": 1e99, "min_tokens": 16},
        {"min_p": 1},
    ],
)
async def test_extreme_options_still_give_an_answer(client, body, options):
    answer = await client.chat(body | options | {"ignore_eos": True}).result()
    assert len(answer.token_ids) == 16 and np.isfinite(answer.logprobs).all()


async def test_options_that_leave_no_token_are_refused(qwen, client, body):
    everything = list(range(qwen.engine.model.format.vocab_size))
    with refused("sampling.invalid", "min_tokens", "stop_token_ids"):
        await client.chat(body | {"min_tokens": 1, "stop_token_ids": everything}).result()


async def test_n_answers_are_those_of_successive_seeds_from_one_prefill(qwen, client, files):
    body = ask(image(files.picture(7)), max_tokens=6) | DRAWN
    answer = await client.chat(body | {"n": 3}).result()
    wanted = [generated(qwen, body | {"seed": 3 + index}).token_ids for index in range(3)]
    assert [list(each.token_ids) for each in answer.choices] == wanted
    assert len({*map(tuple, wanted)}) == 3
    assert answer.usage.fetched_bytes == answer.handoff.items[0].rows.num_bytes


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}, {"min_tokens": 400}], ids=str)
async def test_answers_obey_a_schema_and_stop_when_it_is_whole(client, body, options):
    body = body | DRAWN | {"max_tokens": 400, "n": 2} | obeying(SCHEMA) | options
    for choice in (await client.chat(body).result()).choices:
        jsonschema.validate(json.loads(choice.text), SCHEMA)
        assert choice.finish_reason == "stop"


async def test_a_model_that_wants_spaces_and_control_tokens_still_finishes_its_json(
    qwen, client, body
):
    tokenizer = qwen.engine.tokenizer
    controls = dict.fromkeys(tokenizer.get_added_tokens_decoder(), 100)
    bias = controls | {tokenizer.token_to_id("Ġ"): 50}
    options = {"logit_bias": bias, "max_tokens": 400, "skip_special_tokens": False}
    padded = SCHEMA | {"x-guidance": {"whitespace_pattern": " +"}}
    answer = await client.chat(body | obeying(padded) | options).result()
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert ': "' in answer.text and not controls.keys() & answer.token_ids[:-1]


async def test_json_object_gives_an_object(qwen, client, body):
    closing = {qwen.engine.tokenizer.token_to_id("}"): 100}
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    assert json.loads((await client.chat(body | options).result()).text) == {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#/missing"}, "/missing"),
        ({"$ref": "#"}, "NoExtension"),
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused_before_prefill(
    client, body, schema, cause
):
    with (
        patch.object(LanguageModel, "prefill", side_effect=AssertionError),
        refused("sampling.invalid", "cannot be enforced", cause),
    ):
        await client.chat(body | obeying(schema)).result()
