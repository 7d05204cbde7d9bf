"""Ten turns about one 50 MB video, timed to the first token of each turn after the first.

Each way has the same conversation under a salt of its own, so its rows and its prefix cache are as
warm as the others'. The baseline gives no digest, so it sends the file and does not hash it.
"""

import base64
import io
import json
import secrets
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from subprocess import DEVNULL
from unittest.mock import patch

import aiohttp
import numpy as np

from mmhandoff.client import AsyncClient
from tests.benchmarks import long_video
from tests.benchmarks.metered import Metered, expecting
from tests.support import services
from tests.support.chats import turn, video
from tests.support.oracle import TOLERANCE

_TURNS = 10
_OPTIONS = {"videos_kwargs": {"size": long_video.BUDGET, "num_frames": 32}}
_CLIP = (650, 1920, 1080)  # 50 MB


def _body(source, number, salt):
    messages = [turn("user", video(source), "What is in this video?")]
    for earlier in range(number):
        messages += [turn("assistant", f"It is {earlier}."), turn("user", f"And {earlier + 1}?")]
    sampling = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    options = {"mm_processor_kwargs": _OPTIONS, "cache_salt": salt}
    return {"messages": messages} | sampling | options


async def _by_sdk(client, body):
    """Milliseconds, and the token's log-prob."""
    began = time.perf_counter()
    async with client.chat(body) as stream:
        await anext(stream)
        spent = (time.perf_counter() - began) * 1000
        return spent, (await stream.result()).logprobs[0]


async def _without_digests(client, body):
    with patch("mmhandoff.client.parts.digest_of", lambda _: b""):
        return await _by_sdk(client, body)


async def _by_http(session, address, body):
    """The clock starts once the JSON is written, which is the caller's own cost."""
    data, url = io.BytesIO(json.dumps(body).encode()), f"http://{address}/v1/chat/completions"
    began = time.perf_counter()
    async with session.post(url, data=data, headers={"Content-Type": "application/json"}) as reply:
        reply.raise_for_status()
        [choice] = (await reply.json())["choices"]
    return (time.perf_counter() - began) * 1000, choice["logprobs"]["content"][0]["logprob"]


async def _converse(ways, encoder, prefill, size):
    samples, salts = defaultdict(list), {name: secrets.token_hex(8) for name in ways}
    for number in range(_TURNS):
        logprobs = {}
        for name, (first_token, source) in ways.items():
            is_sent = not number or name == "warm_turn_upload"
            rises = {"file_bytes:upload": size * is_sent, "items:hit": int(number > 0)}
            # After the first turn, the prefix cache covers the video.
            fetched = {"row_bytes:shared_memory": 0} if number else {}
            with expecting([encoder], rises), expecting([prefill], fetched):
                spent, logprobs[name] = await first_token(_body(source, number, salts[name]))
            samples[name].append(spent)
        _require_agreement(logprobs)
    first_token, source = ways["warm_turn_upload"]
    _, logprobs["cold"] = await first_token(_body(source, _TURNS - 1, secrets.token_hex(8)))
    _require_agreement(logprobs)
    medians = {name: statistics.median(each[1:]) for name, each in samples.items()}
    return medians | {"cold_turn": statistics.median(each[0] for each in samples.values())}


def _require_agreement(logprobs):
    if np.ptp(list(logprobs.values())) > TOLERANCE:
        raise RuntimeError(f"the first tokens' log-probs differ: {logprobs}")


async def measure():
    path = long_video.clip(*_CLIP)
    data_url = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    with ExitStack() as stack:
        model = long_video.model(stack.enter_context(tempfile.TemporaryDirectory()))
        encoder, prefill = (
            Metered(stack, services.service, kind, model, "--device=cpu")
            for kind in ("encoder", "prefill")
        )
        addresses = {"encoder": encoder.address, "prefill": prefill.address}
        flags = [f"--{kind}={address}" for kind, address in addresses.items()]
        command = [services.MMHANDOFF, "serve", "--listen=127.0.0.1:0", *flags]
        gateway = stack.enter_context(services.Process(command, log=DEVNULL))
        async with AsyncClient(**addresses) as client, aiohttp.ClientSession() as session:
            ways = {
                "warm_turn": (partial(_by_sdk, client), path),
                "warm_turn_upload": (partial(_without_digests, client), path),
                "warm_turn_http": (partial(_by_http, session, gateway.address), data_url),
            }
            return {"median_ms": await _converse(ways, encoder, prefill, path.stat().st_size)}
