"""Time to the first token, from a video file. A new salt each time keeps every cache cold."""

import asyncio
import os
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import torch

from mmhandoff.cli.options import DEFAULT_MODEL
from mmhandoff.client import AsyncClient
from mmhandoff.diagnostics.samples import draw_clip
from tests.support import services, tiny_models
from tests.support.chats import Files, ask, video
from tests.support.oracle import Oracle

_ROUNDS = 3
TOWER = {"hidden_size": 192, "intermediate_size": 768, "depth": 8}


async def _in_turn(ways):
    samples, tokens = {name: [] for name in ways}, set()
    for _ in range(1 + _ROUNDS):
        for name, first_token in ways.items():
            await asyncio.sleep(0.5)  # for idle threads to stop spinning
            began = time.perf_counter()
            tokens.add(await first_token())
            samples[name].append((time.perf_counter() - began) * 1000)
    if len(tokens) != 1:
        raise RuntimeError(f"the first tokens differ: {tokens}")
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def _cold(request):
    return request | {"cache_salt": secrets.token_hex(8), "max_tokens": 1}


async def _split(folder):
    draw_clip(clip := folder / "sample.mp4")
    request, threads = ask(video(clip), "What is in this video?"), len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    oracle = Oracle(DEFAULT_MODEL)

    async def one_process():
        return oracle.answer(_cold(request)).token_ids[0]

    async def split():
        return (await client.chat(_cold(request)).result()).token_ids[0]

    with services.both(DEFAULT_MODEL, "--device=cpu", threads=threads) as addresses:
        async with AsyncClient(**addresses) as client:
            return await _in_turn({"ttft_one_process": one_process, "ttft_split": split})


async def _overlap(folder):
    model = tiny_models.build(
        folder / "model",
        text={"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8},
        vision=TOWER,
    )
    clip = Files(folder).clip(width=384, height=384, count=64, rate=8)
    request, stages = ask(video(clip), "What?", mm_processor_kwargs={"num_frames": 64}), {}

    async def serial():
        encoded = await client.encode(body := _cold(request))
        async with encoded as handoff:
            answer = await client.generate(handoff, body).result()
        stages["ttft_serial_vision"] = encoded.timings["vision_ms"]
        stages["ttft_serial_prefill"] = answer.timings["prefill_ms"]
        return answer.token_ids[0]

    async def overlapped():
        return (await client.chat(_cold(request)).result()).token_ids[0]

    first, second, *_ = sorted(os.sched_getaffinity(0))
    with (
        services.service("encoder", model, "--device=cpu", core=first) as encoder,
        services.service("prefill", model, "--device=cpu", core=second) as prefill,
    ):
        async with AsyncClient(encoder=encoder.address, prefill=prefill.address) as client:
            return await _in_turn({"ttft_serial": serial, "ttft_overlapped": overlapped}) | stages


async def measure():
    with tempfile.TemporaryDirectory() as folder:
        return {"median_ms": await _overlap(Path(folder)) | await _split(Path(folder))}
