"""The back end in this process, with no connector, so that rows pass through the service."""

import asyncio
import json
import re
import shutil
import subprocess
import sys

import pytest

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.vllm.engine import VllmEngine
from mmhandoff.client import AsyncClient
from mmhandoff.core import Limits
from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.oracle import differences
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
    """Its checkpoint asks for sampling, and ends at the last token of `greedy`'s answer."""
    folder = shutil.copytree(qwen.folder, tmp_path_factory.mktemp("defaults") / "model")
    defaults = {"do_sample": True, "temperature": 1.5, "repetition_penalty": 2.0, "top_k": 50}
    defaults["eos_token_id"] = [qwen.oracle.end, greedy[1].token_ids[-1]]
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    started = VllmEngine(backend(folder, **SMALL, ec_transfer_config=None))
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
