"""`mmhandoff prefill --engine vllm`, with vLLM's scheduler and worker in processes of their own."""

import asyncio
import json
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from mmhandoff.client import AsyncClient, Tls
from mmhandoff.core import InvalidRequestError, TensorHandle, UnavailableError
from tests.support import services
from tests.support.certificates import issue
from tests.support.chats import ask, image, turn, video
from tests.support.layouts import edit
from tests.support.misleading import DAMAGED_PART, with_damaged_image, with_mispredicted_videos
from tests.support.oracle import differences
from tests.support.prefill_checks import check_concurrent_requests
from tests.support.refusals import refused
from tests.vllm.environment import SMALL

HELD_BYTES = 400_000  # a row is 1 KiB


@pytest.fixture(scope="module")
def pair(qwen, tmp_path_factory):
    """Under mutual TLS and a token, so every fetch shows that the worker has both."""
    folder = tmp_path_factory.mktemp("secrets")
    keys = issue(folder, "ours")
    (folder / "token").write_text(token := "0123456789abcdef" * 2)
    both = [f"--tls-cert={keys.cert}", f"--tls-key={keys.key}", f"--tls-client-ca={keys.ca}"]
    both += [f"--token-file={folder / 'token'}"]
    own = [f"--tls-ca={keys.ca}", f"--max-held-bytes={HELD_BYTES}", "--reserve-seconds=120"]
    own += ["--engine=vllm", f"--engine-args={json.dumps(SMALL)}", "--chunk-tokens=24"]
    with ExitStack() as stack:
        encoder = stack.enter_context(services.encoder_from_main(qwen.folder, *both))
        prefill = stack.enter_context(services.service("prefill", qwen.folder, *both, *own))
        addresses = {"encoder": encoder.address, "prefill": prefill.address}
        arguments = addresses | {"tls": Tls(**vars(keys)), "token": token}
        yield SimpleNamespace(client=arguments, process=prefill.process)


@pytest.fixture
async def client(pair):
    async with AsyncClient(**pair.client) as client:
        yield client


async def test_concurrent_requests_each_match_transformers(client, qwen, files):
    await check_concurrent_requests(client, qwen, files)


async def test_tokens_stream_and_usage_counts_hits_and_fetches(client, files):
    request = ask(image(files.picture(9, 256, 256)), max_tokens=6)
    first = await client.chat(request).result()
    stream = client.chat(request)
    assert [len(delta.token_ids) async for delta in stream] == [1] * 6
    again = await stream.result()
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 64)
    assert (first.usage.fetched_bytes, first.timings["transport"]) == (64 << 10, "vllm_worker")
    assert again.usage.fetched_bytes == 0
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-4)
    assert first.finish_reason == "length"
    assert (await client.prefill_info()).prefix_reuse


async def test_a_later_turn_about_a_video_fetches_no_rows(client, qwen, files):
    request = ask(video(files.clip(12, 128, 128)), "What happens?")
    first = await client.chat(request).result()
    request["messages"] += [turn("assistant", "Not much."), turn("user", "Why?")]
    later = await client.chat(request).result()
    assert differences(later, qwen.oracle.answer(request)) == []
    assert (first.usage.fetched_bytes, later.usage.fetched_bytes) == (48 << 10, 0)
    assert later.usage.cached_tokens == first.usage.prompt_tokens // 32 * 32


async def test_concurrent_requests_about_one_picture_fetch_it_once(client, files):
    requests = [ask(str(number), image(files.picture(13, 512, 512))) for number in range(3)]
    answers = await asyncio.gather(*(client.chat(request).result() for request in requests))
    assert [answer.usage.cached_tokens for answer in answers] == [0] * 3
    assert sum(answer.usage.fetched_bytes for answer in answers) == 256 << 10


async def test_the_workers_wait_for_rows_is_not_counted_as_prefill(client, files):
    request = ask(image(files.picture(10, 256, 256)), max_tokens=1)
    async with await client.encode(request) as handoff:
        timings = (await client.generate(handoff, request).result()).timings
    assert min(timings["fetch_ms"], timings["prefill_ms"]) > 0
    assert "vision_ms" not in timings


async def test_sampling_options_choose_tokens_and_leave_logprobs_raw(client, qwen, files):
    request = ask(image(files.picture()), max_tokens=12)
    greedy = qwen.oracle.answer(request)

    async def answer(**options):
        return await client.chat(request | {"temperature": 2.0} | options).result()

    assert differences(await answer(top_k=1), greedy) == []
    assert differences(await answer(top_p=1e-6), greedy) == []
    assert differences(await answer(temperature=1e-9), greedy) == []
    drawn = [(await answer(seed=seed)).token_ids for seed in (-1, -1, 2)]
    assert drawn[0] == drawn[1] != drawn[2] != tuple(greedy.token_ids)
    stop = greedy.text[3:5]
    stopped = await answer(temperature=0, stop=[stop])
    assert (stopped.text, stopped.finish_reason) == (greedy.text.partition(stop)[0], "stop")
    with refused("sampling.invalid", "temperature"):
        await answer(temperature=2.5)


async def test_bad_handoffs_fail_alone_and_the_engine_lives_on(client, qwen, files):
    request = ask(video(files.clip(4)), max_tokens=24)
    too_large = ask(image(files.picture(0, 768, 768)))
    async with await client.encode(request) as leased:
        inline = await client.fetch(leased)
        beside = client.generate(leased, request)
        await anext(beside)
        narrow = TensorHandle.inline(inline.items[0].rows.array()[:, :64])
        with refused("rows.width_mismatch"):
            await client.generate(edit(inline, "items.0.rows", narrow)).result()
        with refused("lease.content_mismatch"):
            await client.generate(edit(leased, "items.0.content_key", bytes(32))).result()
        with refused("limit.held_bytes", str(HELD_BYTES)):  # only the worker can find this
            await client.chat(too_large).result()
        answers = await beside.result(), await client.generate(inline, request).result()
    for answer in answers:
        assert differences(answer, qwen.oracle.answer(request)) == []


async def test_a_damaged_file_fails_in_the_worker_with_its_class_rule_and_field(client, files):
    async with await client.encode(request := with_damaged_image(files), early=True) as handoff:
        with refused("media.undecodable", kind=InvalidRequestError) as caught:
            await client.generate(handoff, request).result()
    assert caught.value.field == DAMAGED_PART


async def test_a_video_that_contradicts_its_headers_is_encoded_again(client, qwen, files, caplog):
    request, oracle = with_mispredicted_videos(files, qwen.oracle, 60)
    assert differences(await client.chat(request).result(), oracle.answer(request)) == []
    assert caplog.text.count("again after lease.mispredicted") == 1


async def test_the_engine_listens_on_loopback_only(pair):
    family = [front := psutil.Process(pair.process.pid), *front.children(recursive=True)]
    hosts = {each.laddr.ip for process in family for each in process.net_connections()}
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


async def test_the_service_says_so_and_exits_when_vllm_dies(client, pair):
    for child in psutil.Process(pair.process.pid).children(recursive=True):
        child.kill()
    with refused("engine.dead", kind=UnavailableError):
        await client.chat(ask("What is")).result()
    assert await asyncio.to_thread(pair.process.wait, 120) != 0
