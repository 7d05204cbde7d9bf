"""From rows ready in the encoder service until this process has checked them and read each page.

To time only some: python -m tests.benchmarks.transfer shm memcpy --case _4mb --rounds 5
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from mmhandoff.client import AsyncClient, Tls
from mmhandoff.core import check, from_bytes, to_bytes
from mmhandoff.core.tensor import bytes_of
from mmhandoff.server.settings import PrefillSettings
from mmhandoff.transport.intake import open_intake
from mmhandoff.transport.reader import RowReader
from tests.benchmarks import peers
from tests.benchmarks.peers import WIDTH, touch
from tests.support.certificates import issue
from tests.support.rig import Rig
from tests.support.synthetic import recipe, request, whole

# Rows per frame group, groups, tensors in flight, and rounds.
CASES = {"": (594, 20, 1, 11), "_4mb": (128, 1, 1, 15), "_x8": (594, 20, 8, 3)}
FIRST_WINDOW = 2048
_ROUTES = ("shm", "network", "grpc_stream", "grpc_stream_tls", "nixl")
_PEERS = ("memcpy", *peers.NAMES)
_LEAD_SECONDS = 0.1  # for receivers to be waiting when the rows become ready, as the peers' are
_BUDGET = 8 * (11_880 * WIDTH * 2 + 64)


class Route:
    def __init__(self, client, intake):
        self.client, self.intake = client, intake

    async def fresh(self, cells, steps, count, verify):
        """Seconds to the first window and to the end."""
        at = time.monotonic() + _LEAD_SECONDS * count
        async with AsyncExitStack() as stack:
            handoffs = []
            for index in range(count):
                body = request(recipe(cells, steps, index, at=at))
                encoded = await self.client.encode(body, early=True)
                handoffs.append(await stack.enter_async_context(encoded))
            results = await asyncio.gather(
                *(self._read(to_bytes(each), stack) for each in handoffs)
            )
            verify([data for data, _, _ in results])
        return results[0][1] - at, max(end for _, _, end in results) - at

    async def held(self, cells, steps, count, verify):
        """Seconds from having the handoff's bytes to the end, with its rows already in the slot."""
        async with AsyncExitStack() as stack:
            messages = []
            for index in range(count):
                encoded = await self.client.encode(request(recipe(cells, steps, index, at=0)))
                messages.append(to_bytes(await stack.enter_async_context(encoded)))
            began = time.monotonic()
            results = await asyncio.gather(*(self._read(each, stack) for each in messages))
            verify([data for data, _, _ in results])
        return max(end for _, _, end in results) - began

    async def _read(self, message, stack):
        checked = check(from_bytes(message))
        reader = await stack.enter_async_context(RowReader(checked, self.intake))
        times, length = [], checked.num_tokens
        for start, stop in ((0, min(FIRST_WINDOW, length)), (min(FIRST_WINDOW, length), length)):
            window = checked.window(start, stop)
            [rows] = await reader.read(window)
            for placement in window.placements:
                touch(bytes_of(rows[placement.rows]))
            reader.verify()
            times.append(time.monotonic())
        return bytes_of(rows), *times


async def open_routes(folder, stack, names):
    rig, files = Rig(folder, WIDTH), issue(folder, "tls")
    flags = "--cache-bytes=0", f"--max-held-bytes={_BUDGET}"
    secure = f"--tls-cert={files.cert}", f"--tls-key={files.key}"
    routes = {}
    for encoder_flags, tls, transports in (
        ((), None, {"shm": "shared_memory"}),
        (("--no-shared-memory",), None, {"network": "bulk_socket", "grpc_stream": "grpc"}),
        (("--no-shared-memory", "--nixl"), None, {"nixl": "nixl"}),
        (("--no-shared-memory", *secure), Tls(ca=files.ca), {"grpc_stream_tls": "grpc"}),
    ):
        if transports.keys().isdisjoint(names):
            continue
        address = stack.enter_context(rig.process("encoder", *flags, *encoder_flags)).address
        client = await stack.enter_async_context(AsyncClient(encoder=address, tls=tls))
        for name, transport in transports.items():
            settings = PrefillSettings(
                model="",
                listen="127.0.0.1:0",
                transport=transport,
                max_held_bytes=_BUDGET,
                tls_ca=tls and tls.ca,
            )
            routes[name] = Route(
                client, open_intake(settings.intake, stack.enter_context(ExitStack()))
            )
    return {name: route for name, route in routes.items() if name in names}


@cache
def digest_of(num_rows):
    return xxhash.xxh3_64_intdigest(bytes_of(whole(num_rows, WIDTH)))


async def one_round(names, routes, others, cells, steps, count):
    num_rows, seconds = cells * steps, {}
    expected = digest_of(num_rows)

    def verify(received):
        if [xxhash.xxh3_64_intdigest(data) for data in received] != [expected] * count:
            raise RuntimeError("the bytes that arrived are not those that were sent")
        for data in map(memoryview, received):
            if not data.readonly:  # so that a reused buffer cannot pass with the last round's bytes
                np.frombuffer(data, np.uint8)[::4096] ^= 1

    for name, route in routes.items():
        first, seconds[name] = await route.fresh(cells, steps, count, verify)
        if name == "network" and count == 1 and num_rows > FIRST_WINDOW:
            seconds["network_first_window"] = first
        if name in ("shm", "network"):
            seconds[f"{name}_cached"] = await route.held(cells, steps, count, verify)
    if "memcpy" in names:
        received, seconds["memcpy"] = others.memcpy(num_rows, count)
        verify(received)
        if count == 1:
            received, seconds["shm_copy_and_check_alone"] = others.copy_and_check(cells, steps)
            verify(received)
    for name in filter(names.__contains__, peers.NAMES):
        at = time.monotonic() + _LEAD_SECONDS
        received, end = others.transfer(name, num_rows, count, at)
        seconds[name] = end - at
        verify(received)
        del received
    return seconds


async def take_turns(names, cases):
    """Milliseconds for each round, by figure. The cases share one set of processes."""
    samples = defaultdict(list)
    if not (names and cases):
        return samples
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        routes = await open_routes(folder, stack, names)
        others = stack.enter_context(peers.Peers()) if set(names) & set(_PEERS) else None
        for suffix, (*size, rounds) in cases.items():
            await one_round(names, routes, others, *size)  # warms every buffer
            for _ in range(rounds):
                for name, seconds in (await one_round(names, routes, others, *size)).items():
                    samples[name + suffix].append(seconds * 1000)
    return samples


async def sample(cases, names):
    single = {suffix: case for suffix, case in cases.items() if case[2] == 1}
    several = {suffix: case for suffix, case in cases.items() if suffix not in single}
    samples = await take_turns(names, single)
    # Eight tensors on every route at once would not fit in memory, so there they take turns.
    for turn in [*([route] for route in _ROUTES), _PEERS]:
        samples |= await take_turns([name for name in turn if name in names], several)
    return samples


async def measure(cases=CASES):
    samples = await sample(cases, _ROUTES + _PEERS)
    return {"median_ms": {name: statistics.median(each) for name, each in samples.items()}}


def main():
    parser = argparse.ArgumentParser(description="Time some routes and baselines, at one size.")
    parser.add_argument("names", nargs="+", choices=_ROUTES + _PEERS)
    parser.add_argument("--case", choices=CASES, default="", help="by default, one 389 MB tensor")
    parser.add_argument("--rounds", type=int)
    chosen = parser.parse_args()
    *size, rounds = CASES[chosen.case]
    cases = {chosen.case: (*size, chosen.rounds or rounds)}
    for name, each in asyncio.run(sample(cases, chosen.names)).items():
        print(f"{name:28} least {min(each):7.1f} ms, median {statistics.median(each):7.1f} ms")


if __name__ == "__main__":
    main()
