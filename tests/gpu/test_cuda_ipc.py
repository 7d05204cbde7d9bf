"""CUDA IPC between real processes: on the real driver, or without a GPU on its stand-in."""

import asyncio
from dataclasses import replace

import pytest

from mmhandoff.client import AsyncClient
from tests.support import services
from tests.support.cuda import FLAGS, after_the_exporter_ends
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=8)


async def test_cuda_ipc_parity_pruned_and_after_a_hit(qwen, files, device, driver):
    flags, chunks = (*FLAGS, f"--device={device}", "--dtype=float32"), ["--chunk-tokens=7"]
    with services.both(qwen.folder, *flags, prefill_flags=chunks, **driver) as addresses:
        async with AsyncClient(**addresses) as client:
            for body in (files.mixed(), files.mixed(video_pruning_rate=0.5)):
                answer = await client.chat(body).result()
                assert differences(answer, qwen.oracle.answer(body)) == []
                assert answer.timings["transport"] == "cuda_ipc"
    assert answer.usage.cached_tokens


@pytest.mark.parametrize("case", ["reaped", "a zombie", "during a copy"])
def test_a_killed_exporter_is_not_read(driver, case):
    lost = "fetch.encoder_lost"
    assert after_the_exporter_ends(case, driver) == [lost, lost, "ok"]


async def test_prefill_outlives_an_encoder_that_is_killed_under_it(rig, driver):
    page, stuck = services.free_address(), recipe(256, seed=1, wait_for=str(rig.folder / "never"))
    with (
        rig.process("encoder", *FLAGS, f"--metrics-listen={page}", **driver) as doomed,
        rig.process("encoder", *FLAGS, **driver) as successor,
        rig.process("prefill", *FLAGS, **driver) as prefill,
    ):
        async with AsyncClient(encoder=doomed.address, prefill=prefill.address) as client:
            assert (await rig.answers(client, VIDEO)).timings["transport"] == "cuda_ipc"
            sent = await services.metric(page, name := "row_bytes_total:cuda_ipc")
            encoded = await client.encode(request(VIDEO, stuck), early=True)
            reading = asyncio.create_task(client.generate(replace(encoded.handoff)).result())
            await services.until_metric(page, name, lambda now: now == 2 * sent)
            doomed.process.kill()
            with refused("fetch.encoder_lost"):
                await reading
        async with AsyncClient(encoder=successor.address, prefill=prefill.address) as client:
            assert (await rig.answers(client, VIDEO)).timings["transport"] == "cuda_ipc"
