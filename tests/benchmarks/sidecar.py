"""New images through vLLM's server, alone and with our encoder.

Both have the same model, flags and threads, and they take turns on the same two cores. vLLM's own
encoder split is not here, since this CPU's model runner refuses an encoder-only instance.
"""

import asyncio
import base64
import io
import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image

from tests.support import services, tiny_models
from tests.support.chats import ask, image, noise
from tests.support.oracle import TOLERANCE
from tests.vllm.environment import ENVIRONMENT, SMALL

IMAGES, CALLERS, SIDE = 150, 16, 448
_ROUNDS = 5
_SETTLE_SECONDS = 1.5  # vLLM's processes spin for a second after their last step
_BIN = services.ROOT / ".venv-vllm/bin"
_CONFIG = SMALL | {"dtype": "float32", "host": "127.0.0.1", "served_model_name": "tiny"}


class Servers(ExitStack):
    """They start side by side. Their logs are shown only if one fails to."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._model = tiny_models.build(folder / "model", template="qwen3_vl")
        self.processes, self.addresses = {}, {}

    def start_stock(self):
        self._vllm("stock", _BIN / "vllm")

    def start_sidecar(self):
        address = services.free_address()
        flags = ["--device=cpu", "--dtype=float32", "--drain-seconds=0", f"--listen={address}"]
        self._start(
            "sidecar_encoder", services.MMHANDOFF, "encoder", "--model", self._model, *flags
        )
        self._vllm("sidecar", _BIN / "mmhandoff", "vllm", flags=["--encoder", address])

    async def until_ready(self):
        def is_up(name):
            if self.processes[name].process.poll() is not None:
                raise RuntimeError(f"{name} did not start:\n{self._log(name).read_text()[-4000:]}")
            with suppress(OSError):
                return services.get(self.addresses[name], "/health")[0] == 200

        for name in self.addresses:
            while not is_up(name):
                await asyncio.sleep(0.5)
        assert self.processes["sidecar_encoder"].address

    def cpu_seconds(self, way):
        """Of each of its servers, with their children."""
        roots = {
            name: psutil.Process(each.process.pid)
            for name, each in self.processes.items()
            if name.startswith(way)
        }
        return {
            name: sum(sum(each.cpu_times()[:2]) for each in [root, *root.children(recursive=True)])
            for name, root in roots.items()
        }

    def _vllm(self, name, *program, flags=()):
        self.addresses[name] = address = services.free_address()
        config = self._folder / f"{name}.yaml"
        config.write_text(json.dumps(_CONFIG | {"port": int(address.split(":")[1])}))
        words = [self._model, "--config", config, "--disable-uvicorn-access-log", *flags]
        self._start(name, *program, "serve", *words)

    def _start(self, name, *command):
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        log = self.enter_context(self._log(name).open("w"))
        environment = ENVIRONMENT | {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
        process = services.Process(["taskset", "-c", cores, *command], log=log, **environment)
        self.processes[name] = self.enter_context(process)

    def _log(self, name):
        return self._folder / f"{name}.log"


def picture(seed):
    """A JPEG about as large as a photograph of this size."""
    file = io.BytesIO()
    coarse = Image.fromarray(noise(seed, SIDE // 8, SIDE // 8))
    coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(file, "JPEG")
    return image(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")


async def _answer(session, address, part):
    sampling = {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    body = ask(part, "What is this?", **sampling)
    async with session.post(f"http://{address}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {await response.text()}")
        reply = await response.json()
    [choice] = reply["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return reply["prompt_token_ids"] + choice["token_ids"], logprobs


async def answer_all(session, address, parts):
    callers = asyncio.Semaphore(CALLERS)

    async def in_turn(part):
        async with callers:
            return await _answer(session, address, part)

    return await asyncio.gather(*map(in_turn, parts))


def require_agreement(stock, sidecar):
    for (ids, logprobs), (stock_ids, stock_logprobs) in zip(sidecar, stock, strict=True):
        if ids != stock_ids or not np.allclose(logprobs, stock_logprobs, 0, TOLERANCE):
            found = f"{ids[-4:]}, {logprobs}, not {stock_ids[-4:]}, {stock_logprobs}"
            raise RuntimeError(f"with our encoder, vLLM answered {found}")


async def _in_turn(servers, session):
    warm_up = [picture((0, number)) for number in range(2 * CALLERS)]
    for address in servers.addresses.values():
        await answer_all(session, address, warm_up)
    wall, cpu = defaultdict(list), defaultdict(list)
    for round in range(1, 1 + _ROUNDS):
        parts, answers = [picture((round, number)) for number in range(IMAGES)], {}
        for way, address in servers.addresses.items():
            await asyncio.sleep(_SETTLE_SECONDS)
            before, began = servers.cpu_seconds(way), time.perf_counter()
            answers[way] = await answer_all(session, address, parts)
            wall[f"serve_{way}"].append((time.perf_counter() - began) * 1000)
            for name, seconds in servers.cpu_seconds(way).items():
                cpu[f"serve_{name}"].append((seconds - before[name]) * 1000 / IMAGES)
        require_agreement(**answers)
    return {
        kind: {name: statistics.median(each) for name, each in samples.items()}
        for kind, samples in [("median_ms", wall), ("cpu_ms_per_request", cpu)]
    }


async def measure():
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
        servers.start_stock()
        servers.start_sidecar()
        await servers.until_ready()
        # A connection that is idle between turns could be closed just as it is used again.
        connector = aiohttp.TCPConnector(keepalive_timeout=1)
        async with aiohttp.ClientSession(connector=connector) as session:
            return await _in_turn(servers, session)
