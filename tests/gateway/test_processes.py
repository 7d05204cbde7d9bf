"""The official client against `mmhandoff serve` and both services, each a process of its own."""

import asyncio
import json
import random
import re
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest

from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.fronts import Front

ENDLESS = {"max_tokens": 16000, "ignore_eos": True}


@asynccontextmanager
async def served(*flags, model="tiny", threads=1, log=None):
    command = [services.MMHANDOFF, "serve", "--listen=127.0.0.1:0", *flags]
    with services.Process(command, threads, log, MMHANDOFF_API_KEY="old new") as process:
        url = f"http://{process.address}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="new", max_retries=0) as client:
            yield Front(client, model), process


@pytest.fixture(scope="module")
async def deployed(tiny):
    model, metrics = tiny("qwen3_vl", "qwen3_vl"), services.free_address()
    flags = [f"--metrics-listen={metrics}", "--lease-seconds=3600"]
    with services.both(model.folder, "--device=cpu", encoder_flags=flags) as addresses:
        given = [f"--{name}={address}" for name, address in addresses.items()]
        async with served(*given, "--model-name=tiny") as (front, process):
            yield SimpleNamespace(
                front=front, process=process, oracle=model.oracle, metrics=metrics, flags=given
            )


async def test_a_mixed_chat_has_the_ids_and_log_probs_of_one_process(deployed, files):
    for request in (files.mixed(), files.mixed(video_pruning_rate=0.5), ask("Only text")):
        assert await deployed.front.differences(request, deployed.oracle) == []


async def test_a_tool_round_trip_has_transformers_prompt(deployed, files):
    await deployed.front.check_tool_round_trip(files, deployed.oracle)


async def test_a_list_of_frames_is_a_video(deployed, files):
    await deployed.front.check_list_of_frames(files, deployed.oracle)


async def test_output_obeys_a_schema(deployed, files):
    await deployed.front.check_schema(files)


async def test_no_lease_is_left_after_100_disconnects(deployed, files):
    chance, address = random.Random(0), deployed.process.address
    before = services.scrape(address).get("mmhandoff_calls_total:CANCELLED:chat", 0)

    async def at_some_stage():
        await services.until_metric(address, "queue_depth:requests", bool)
        await asyncio.sleep(chance.uniform(0, 0.05))  # any moment must do

    for number in range(100):
        request = ask(image(files.picture(number)), video(files.clip()), **ENDLESS)
        await deployed.front.disconnect(request, at_some_stage if number % 4 else None)
        await services.until_metric(address, "queue_depth:requests", lambda depth: depth == 0)
    assert services.scrape(address)["mmhandoff_calls_total:CANCELLED:chat"] == before + 100
    assert services.scrape(address)["mmhandoff_held_bytes"] == 0
    for name in ("leases", "held_bytes"):
        await services.until_metric(deployed.metrics, name, lambda left: left == 0)


async def test_the_manuals_example_runs(deployed, files, tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (services.ROOT / "docs/serve.md").read_text(), re.S)
    code = code.replace("127.0.0.1:8000", deployed.process.address).replace("unused", "new")
    shutil.copy(files.clip(), tmp_path / "my.mp4")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert done.stdout


async def test_with_addresses_it_loads_no_torch(deployed):
    await deployed.front.create(ask("Hello"))
    mapped = [each.path for each in psutil.Process(deployed.process.process.pid).memory_maps()]
    assert any("grpc" in path for path in mapped)
    assert not any("torch" in path for path in mapped)


async def test_only_health_and_metrics_are_open_without_a_key(deployed):
    client = deployed.front.client
    assert [each.id async for each in client.with_options(api_key="old").models.list()] == ["tiny"]
    with pytest.raises(openai.AuthenticationError) as raised:
        await Front(client.with_options(api_key="ne"), "tiny").create(ask("Hello"))
    assert raised.value.code == "auth.api_key"
    paths = ("/health", "/metrics", "/v1/models", "/v1/other")
    assert [services.get(deployed.process.address, path)[0] for path in paths] == [
        200,
        200,
        401,
        401,
    ]


async def test_after_sigterm_it_finishes_its_answers_and_takes_no_more(deployed):
    async with served(*deployed.flags, "--model-name=tiny", "--drain-seconds=600") as (front, own):
        async with await front.create(ask("Hello", **ENDLESS), stream=True) as stream:
            own.process.send_signal(signal.SIGTERM)
            await services.eventually(lambda: services.get(own.address, "/health")[0] == 503)
            with pytest.raises(openai.InternalServerError, match=r"service\.draining"):
                await front.create(ask("Hello"))
            assert [await anext(stream) for _ in range(50)]
        assert await asyncio.to_thread(own.process.wait) == 0


async def test_the_services_that_it_starts_log_each_request_in_its_format(tiny, files, tmp_path):
    folder, log = str(tiny("qwen3_vl", "qwen3_vl").folder), tmp_path / "log"
    flags = f"--model={folder}", "--device=cpu", "--log-format=json"
    with log.open("a") as file:
        async with served(*flags, model=folder, log=file) as (front, _):
            await front.create(ask(image(files.picture())), extra_headers={"X-Request-Id": "r-1"})
    lines = [json.loads(line) for line in log.read_text().splitlines() if "r-1" in line]
    said = {line["message"]: line for line in lines}
    assert said.keys() >= {"chat", "Encode", "Generate"}
    assert said["Encode"]["items_miss"] == 1


@pytest.mark.slow
async def test_with_a_model_it_starts_both_services_and_real_smolvlm2_answers(tmp_path):
    name, clip = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", tmp_path / "sample.mp4"
    draw = [sys.executable, "-m", "mmhandoff.diagnostics.samples", clip]
    assert await (await asyncio.create_subprocess_exec(*draw)).wait() == 0
    request = ask(video(clip), "What shape is in this video, and what colour is it?")
    request |= {"mm_processor_kwargs": {"num_frames": 2}, "temperature": 0, "max_tokens": 24}
    colour = {"enum": ["blue", "green", "red"]}
    schema = {"properties": {"colour": colour}, "required": ["colour"]}
    schema |= {"type": "object", "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "seen", "schema": schema}}

    async with served("--model", name, model=name, threads=2) as (front, own):
        chunks = [chunk async for chunk in await front.create(request, stream=True)]
        as_json = await front.create(request, response_format=form)
        children = psutil.Process(own.process.pid).children()
    assert "circle" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks).lower()
    assert json.loads(as_json.choices[0].message.content) == {"colour": "red"}
    assert len(children) == 2
    assert not any(Path(f"/proc/{child.pid}").exists() for child in children)
