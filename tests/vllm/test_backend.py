"""The back end in this process, with no connector, so that rows pass through the service."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import typer
from typer.testing import CliRunner
from vllm import EngineArgs, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.vllm import calls, render
from mmhandoff.adapters.vllm.engine import VllmEngine
from mmhandoff.cli import flags
from mmhandoff.client import AsyncClient
from mmhandoff.core import InternalError, InvalidRequestError, Limits, features
from mmhandoff.server import backends
from mmhandoff.server.settings import PrefillSettings
from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.fronts import no_blanks
from tests.support.greedy import greedy_answer
from tests.support.misleading import DAMAGED_PART, with_damaged_image
from tests.support.oracle import TOLERANCE, differences
from tests.support.prefill_checks import check_schema_is_obeyed, obeying
from tests.support.refusals import refused
from tests.vllm.environment import SMALL


def backend(folder, device="auto", **given):
    return Backend(name="tiny", folder=folder, device=device, limits=Limits(), engine_args=given)


@pytest.fixture(scope="module")
def greedy(qwen, files):
    request = ask(image(files.picture(11)), "them", max_tokens=8)
    return request, qwen.oracle.answer(request)


@pytest.fixture(scope="module")
def engine(qwen, greedy, tmp_path_factory):
    """Its checkpoint asks for sampling, and ends at the last token of `greedy`'s answer.

    Its reasoning parser must not hold a schema back.
    """
    folder = shutil.copytree(qwen.folder, tmp_path_factory.mktemp("defaults") / "model")
    defaults = {"do_sample": True, "temperature": 1.5, "repetition_penalty": 2.0, "top_k": 50}
    defaults["eos_token_id"] = [qwen.oracle.end, greedy[1].token_ids[-1]]
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    started = VllmEngine(
        backend(folder, **SMALL, ec_transfer_config=None, reasoning_parser="qwen3")
    )
    yield started
    started.close()


@pytest.fixture(scope="module")
async def client(qwen, engine):
    async with (
        services.prefill_here(engine) as address,
        AsyncClient(encoder=qwen.encoder.address, prefill=address) as client,
    ):
        yield client


async def test_pruned_rows_are_fetched_by_the_service(client, qwen, files):
    request = files.mixed(video_pruning_rate=0.5, max_tokens=1)
    answer = await client.chat(request).result()
    assert differences(answer, qwen.oracle.answer(request)) == []
    assert answer.timings["transport"] == "shared_memory"
    assert not (await client.prefill_info()).prefix_reuse


async def test_the_service_finds_a_failed_fetchs_cause_if_no_worker_gives_one(
    client, engine, files, monkeypatch
):
    async def fail_with_no_cause(*_, **__):
        raise InternalError("engine.request_failed", "vLLM failed the request; see its log")
        yield

    monkeypatch.setattr(engine, "_target", replace(engine._target, has_connector=True))
    monkeypatch.setattr(calls, "generate", fail_with_no_cause)
    with refused("media.undecodable", kind=InvalidRequestError) as caught:
        await client.chat(with_damaged_image(files)).result()
    assert caught.value.field == DAMAGED_PART
    with refused("engine.request_failed"):
        await client.chat(ask(image(files.picture()))).result()


async def test_the_checkpoint_gives_end_tokens_but_no_sampling_defaults(client, greedy):
    request, expected = greedy
    answer = await client.chat(request | {"max_tokens": 50}).result()
    count = expected.token_ids.index(expected.token_ids[-1]) + 1
    assert (list(answer.token_ids), answer.finish_reason) == (expected.token_ids[:count], "stop")
    assert answer.logprobs == pytest.approx(expected.logprobs[:count], abs=1e-4)


async def test_a_caller_that_leaves_aborts_its_request(client, engine):
    await engine._llm.pause_generation(mode="keep")  # so that it cannot end of its own accord
    try:
        stream = client.chat(ask("What is", max_tokens=1000))
        waiting = asyncio.ensure_future(stream.result())
        await services.eventually(lambda: engine._llm.get_num_unfinished_requests() == 1, 120)
        waiting.cancel()
        await stream.cancel()
        await services.eventually(lambda: engine._llm.get_num_unfinished_requests() == 0, 120)
    finally:
        await engine._llm.resume_generation()
    assert len((await client.chat(ask("What is", max_tokens=1)).result()).token_ids) == 1


@pytest.fixture(scope="module")
def ends(qwen, greedy):
    return [qwen.oracle.end, greedy[1].token_ids[-1]]


async def test_every_sampling_option_is_offered(client):
    assert set(features.OF_ENGINES) <= set((await client.prefill_info()).info.features)


async def test_options_in_one_batch_choose_tokens_as_defined_and_leave_logprobs_raw(
    client, qwen, greedy, ends
):
    request = greedy[0] | {"max_tokens": 32, "top_logprobs": 3}
    endless = request | {"ignore_eos": True}
    plain = greedy_answer(qwen.oracle, endless, ends).token_ids
    requests = [
        request,
        endless,
        endless | {"frequency_penalty": -2},
        endless | {"presence_penalty": -2},
        endless | {"repetition_penalty": 0.5},
        endless | {"repetition_penalty": 2, "frequency_penalty": 0.3, "logit_bias": {70: 9}},
        endless | {"logit_bias": {plain[0]: -100}},
        endless | {"stop_token_ids": [plain[-3]]},
        request | {"stop_token_ids": [plain[1]]},
        request | {"stop_token_ids": [plain[1]], "max_tokens": 2, "min_tokens": 2},
        request | {"min_tokens": 12, "logit_bias": {ends[1]: 100}},
    ]
    answers = await asyncio.gather(*(client.chat(each).result() for each in requests))
    assert len({answer.token_ids for answer in answers}) == len(requests)
    for each, answer in zip(requests, answers, strict=True):
        expected = greedy_answer(qwen.oracle, each, ends)
        assert list(answer.token_ids) == expected.token_ids, each
        assert answer.finish_reason == expected.finish_reason
        assert answer.logprobs == pytest.approx(expected.chosen(expected.raw), abs=TOLERANCE)
        top = np.array([[one[:2] for one in at] for at in answer.choices[0].top_logprobs])
        np.testing.assert_array_equal(top[..., 0], expected.raw.topk(3).indices)
        np.testing.assert_allclose(top[..., 1], expected.raw.topk(3).values, 0, TOLERANCE)


async def test_min_p_cuts_tokens_far_less_likely_than_the_likeliest(client, greedy):
    request = greedy[0] | {"max_tokens": 40, "ignore_eos": True, "seed": 1, "top_logprobs": 1}

    async def lowest_share(**options):
        [answer] = (await client.chat(request | options).result()).choices
        best = [at[0].logprob for at in answer.top_logprobs]
        return np.exp(np.subtract(answer.logprobs, best).min())

    assert await lowest_share() < 0.5 <= await lowest_share(min_p=0.5) < 1


async def test_options_that_would_end_the_worker_fail_alone_or_are_bounded(client, greedy):
    request = greedy[0] | {"min_tokens": 2, "stop_token_ids": list(range(128))}
    with refused("sampling.invalid", "128 stop and end-of-sequence tokens"):
        await client.chat(request).result()
    with refused("sampling.invalid", "stop_token_ids", "128"):
        await client.chat(greedy[0] | {"stop_token_ids": list(range(129))}).result()
    for penalty in (1e-300, 1e29):
        extreme = {"repetition_penalty": penalty, "temperature": 0.01, "min_p": 0.1}
        assert (await client.chat(greedy[0] | extreme).result()).token_ids


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True, "min_tokens": 150}])
async def test_an_answer_obeys_its_schema_and_ends_with_it(client, engine, greedy, ends, options):
    blanks = no_blanks(engine.tokenizer)
    blanks[ends[1]] = -100  # it is no special token, so it would be written after the JSON
    await check_schema_is_obeyed(client, greedy[0] | options | {"logit_bias": blanks})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "colour"},
        {"$ref": "#/$defs/missing"},
        {"type": "string", "pattern": "["},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"enum": []},
        {"properties": 7},
        {"$ref": "#"},  # it compiles, but allows no token
    ],
)
async def test_a_bad_schema_fails_alone(client, qwen, greedy, ends, schema):
    request = greedy[0] | {"max_tokens": 16, "ignore_eos": True}
    beside = asyncio.ensure_future(client.chat(request).result())
    with refused("sampling.invalid", "JSON schema"):
        await client.chat(obeying(request, schema)).result()
    assert list((await beside).token_ids) == greedy_answer(qwen.oracle, request, ends).token_ids


async def test_a_schema_that_only_vllms_scheduler_refuses_fails_the_same_way(client, greedy):
    def accept(params, *_):
        if params.structured_outputs:
            params.structured_outputs._backend = "xgrammar"

    with (
        patch.object(SamplingParams, "_validate_structured_outputs", accept),
        refused("sampling.invalid", "JSON schema", "colour"),
    ):
        await client.chat(obeying(greedy[0], {"type": "colour"})).result()


@pytest.mark.parametrize(
    ("words", "variables", "cap"),
    [([], {}, 0), (["--chunk-tokens=512"], {}, 512), ([], {"MMHANDOFF_CHUNK_TOKENS": "512"}, 512)],
)
def test_a_step_is_sized_as_by_vllms_server_and_capped_only_if_asked(qwen, words, variables, cap):
    def prefill(settings: PrefillSettings):
        backends.load(settings)

    app, given = typer.Typer(), {name: SMALL[name] for name in SMALL if name != "max_num_seqs"}
    app.command()(flags.command(prefill))
    words = [*words, f"--model={qwen.folder}", "--engine=vllm", "--engine-args", json.dumps(given)]
    server = UsageContext.OPENAI_API_SERVER
    with (
        patch.object(AsyncLLM, "from_vllm_config") as start,
        patch.object(EngineArgs, "get_batch_defaults", return_value=({server: 8192}, {server: 9})),
    ):
        CliRunner().invoke(app, words, env=variables, catch_exceptions=False)
    [config] = start.call_args.args
    scheduler = config.scheduler_config
    assert (scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold) == (8192, cap)
    assert config.model_config.multimodal_config.language_model_only


@pytest.mark.parametrize(
    ("given", "rule", "phrase"),
    [
        ({"no_such_thing": 1}, "setting.invalid", "no_such_thing"),
        ({"revision": "v2"}, "setting.invalid", "give its folder"),
        ({"model": "other"}, "setting.invalid", "--model"),
        ({"logprobs_mode": "processed_logprobs"}, "setting.invalid", "raw_logprobs"),
        ({"device": "cuda:1"}, "setting.invalid", "CUDA_VISIBLE_DEVICES"),
        ({"video_pruning_rate": 0.5}, "engine.pruning_enabled", "turn it off"),
        ({"max_model_len": "many"}, "model.unloadable", "vLLM did not start"),
    ],
)
def test_bad_settings_are_refused_before_the_engine_starts(qwen, given, rule, phrase):
    with refused(rule, phrase):
        VllmEngine(backend(qwen.folder, **SMALL | given))


def test_the_example_in_the_manual_runs(qwen, files, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (services.ROOT / "docs/vllm.md").read_text(), re.S)
    code = code.replace('"Qwen/Qwen3-VL-8B-Instruct"', f'"{qwen.folder}", dtype="float32"')
    code = code.replace("max_model_len=32768", f"**{SMALL}")
    (tmp_path / "example.py").write_text(code.replace("127.0.0.1:50051", qwen.encoder.address))
    shutil.copy(files.clip(), tmp_path / "my.mp4")
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr.decode()
    request = ask(video(files.clip()), "What happens?", max_tokens=64, video_pruning_rate=0.5)
    # vLLM withholds a last character that is unfinished, where transformers writes U+FFFD.
    expected = qwen.oracle.answer(request).text.rstrip("\ufffd")
    assert len(expected) > 20
    assert expected in done.stdout.decode()


async def test_an_answer_ends_where_the_rotary_table_does(qwen, engine, files):
    request = ask(video(files.clip(0, 1024, 32)), video_pruning_rate=0.9)
    async with (
        AsyncClient(encoder=qwen.encoder.address) as client,
        await client.encode(request) as leased,
    ):
        handoff = await client.fetch(leased)
    target = replace(engine._target, context_tokens=16384)  # all that the model has
    for asked in (None, 16384):
        _, params = render(handoff, target, SamplingParams(max_tokens=asked))
        last_fed_back = len(handoff.token_ids) + params.max_tokens - 2
        assert last_fed_back + handoff.mrope.delta == 16383
    assert render(handoff, target, SamplingParams(max_tokens=5))[1].max_tokens == 5
