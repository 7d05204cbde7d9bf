"""The SDK's process in `fixed_cost`. It runs under either release, so it uses only what both have.

For each line of JSON that it reads, it makes a round of requests and writes their CPU-ms each.
"""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mmhandoff.client
from mmhandoff.client import AsyncClient
from tests.support import services, synthetic
from tests.support.rig import Rig

_CELLS = 16
_seeds = itertools.count()


def cpu_ms(pid):
    """Of all its threads. The clock's id is the one that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2) * 1000


def _service(kind, rig, *flags):
    path = f"{rig.folder}{os.pathsep}{os.environ['PYTHONPATH']}"
    flags = ("--engine=synthetic", *flags)
    return services.service(kind, rig.folder, *flags, PYTHONPATH=path, log=subprocess.DEVNULL)


async def _round(rig, client, pids, requests, callers, inline):
    recipes = [synthetic.recipe(_CELLS, seed=next(_seeds)) for _ in range(requests)]
    waiting = iter([(synthetic.request(each), rig.expected(each)) for each in recipes])
    transport = "inline" if inline else "shared_memory"

    async def call():
        for request, expected in waiting:
            answer = await client.chat(request).result()
            if (answer.token_ids, answer.timings["transport"]) != (expected, transport):
                raise RuntimeError(f"a wrong answer, or one that did not go by {transport}")

    before = {name: cpu_ms(pid) for name, pid in pids.items()}
    await asyncio.gather(*(call() for _ in range(callers)))
    await services.until_nothing_is_held(client)
    return {name: (cpu_ms(pid) - before[name]) / requests for name, pid in pids.items()}


async def _main(rig):
    with (
        _service("encoder", rig, "--inline-bytes=0") as leasing,
        _service("encoder", rig) as inlining,
        _service("prefill", rig) as prefill,
    ):
        async with (
            AsyncClient(encoder=leasing.address, prefill=prefill.address) as leased,
            AsyncClient(encoder=inlining.address, prefill=prefill.address) as inline,
        ):
            while line := await asyncio.to_thread(sys.stdin.readline):
                way = json.loads(line)
                client, encoder = (inline, inlining) if way["inline"] else (leased, leasing)
                pids = {
                    "sdk": os.getpid(),
                    "encoder": encoder.process.pid,
                    "prefill": prefill.process.pid,
                }
                print(json.dumps(await _round(rig, client, pids, **way)), flush=True)


if __name__ == "__main__":
    if not Path(mmhandoff.client.__file__).is_relative_to(services.ROOT):
        sys.exit(f"the SDK is {mmhandoff.client.__file__}, which is not in {services.ROOT}")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_main(Rig(Path(folder))))
