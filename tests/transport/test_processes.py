"""Between separate processes: size cliffs, and peers that die or freeze."""

import asyncio
import copy
import gc
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core import MMHandoffError, UnavailableError
from mmhandoff.transport.nixl import NixlReceiver
from tests.support.rig import TRANSPORTS, Rig
from tests.support.services import (
    eventually,
    free_address,
    held_bytes,
    prefill_here,
    until_metric,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

SLOW = recipe(256, steps=600, seconds=0.05)


@asynccontextmanager
async def reader_of(engine, **settings):
    async with prefill_here(engine, **settings) as address, AsyncClient(prefill=address) as client:
        yield client


async def through_every_transport(rig, video, budget):
    with rig.process("encoder", "--nixl", f"--max-held-bytes={budget}") as encoder:
        async with AsyncClient(encoder=encoder.address) as client:
            async with await client.encode(request(video)) as handoff:
                expected = rig.expected(video)
                for transport in TRANSPORTS:
                    async with reader_of(rig.engine, transport=transport) as reader:
                        answer = await reader.generate(handoff, request()).result()
                    assert (answer.token_ids, answer.timings["transport"]) == (expected, transport)
            await until_nothing_is_held(client)
    return answer.usage.fetched_bytes


async def test_one_element_over_four_mib_in_a_single_row(tmp_path):
    rig = Rig(tmp_path, width=(2 << 20) + 1)
    assert await through_every_transport(rig, recipe(1), 8 << 20) == (4 << 20) + 2


@pytest.mark.parametrize(
    ("steps", "num_bytes"),
    [(20, 389_283_840), pytest.param(111, 2_160_525_312, marks=pytest.mark.slow)],
)
async def test_a_ten_second_clip_and_over_two_gib(tmp_path, steps, num_bytes):
    rig = Rig(tmp_path, 16_384)
    assert await through_every_transport(rig, recipe(594, steps), num_bytes + 64) == num_bytes


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_an_encoder_lost_in_mid_transfer_is_an_error_on_every_transport(rig, how):
    flags = f"--shm-dir={rig.folder}", "--nixl", f"--max-held-bytes={256 << 20}"
    engines = {transport: copy.copy(rig.engine) for transport in TRANSPORTS}

    async def read(transport, handoff):
        async with reader_of(engines[transport], transport=transport, shm_dir=rig.folder) as reader:
            with pytest.raises(UnavailableError):
                await reader.generate(handoff).result()
            # The same service then reads from another encoder.
            async with await other.encode(request(recipe(4))) as handoff:
                answer = await reader.generate(handoff, request()).result()
        return answer.token_ids, answer.timings["transport"]

    with rig.process("encoder", *flags) as encoder:
        async with rig.here("nixl") as other, AsyncClient(encoder=encoder.address) as remote:
            handoff = (await remote.encode(request(SLOW), early=True)).handoff
            reading = asyncio.gather(*(read(transport, handoff) for transport in TRANSPORTS))
            await eventually(lambda: all(engine.num_windows for engine in engines.values()))
            encoder.process.send_signal(how)
            try:
                assert await reading == [(rig.expected(recipe(4)), each) for each in TRANSPORTS]
            finally:
                encoder.process.kill()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_reader_lost_in_mid_transfer_loses_its_pin(rig, how):
    with rig.process("prefill", f"--shm-dir={rig.folder}") as prefill:
        async with (
            rig.here(metrics_listen=(page := free_address())) as client,
            AsyncClient(prefill=prefill.address) as remote,
        ):
            async with await client.encode(request(SLOW), early=True) as handoff:
                reading = asyncio.create_task(remote.generate(handoff).result())
                await until_metric(page, "row_bytes_total:shared_memory", bool)
                prefill.process.send_signal(how)
            assert how == signal.SIGKILL or await held_bytes(client)
            with pytest.raises(MMHandoffError):
                await reading
            await until_nothing_is_held(client)
            prefill.process.kill()


async def test_the_segment_of_a_killed_encoder_is_reclaimed_and_unmapped(rig):
    shm = f"--shm-dir={rig.folder}"
    with rig.process("prefill", shm) as prefill, rig.process("encoder", shm) as encoder:
        async with AsyncClient(encoder=encoder.address, prefill=prefill.address) as client:
            await rig.answers(client, recipe(4))
        [segment] = rig.folder.glob("mmhandoff-*")
        maps = Path(f"/proc/{prefill.process.pid}/maps")
        assert segment.name in maps.read_text()
        encoder.process.kill()
        await eventually(lambda: not segment.exists() and segment.name not in maps.read_text())


@pytest.mark.parametrize("ends_by", ["cancel", "lost encoder"])
async def test_an_unfinished_request_does_not_keep_a_dead_encoders_segment_mapped(rig, ends_by):
    maps = Path("/proc/self/maps")
    gc.disable()  # with torch loaded, a full collection may be hours away
    try:
        with rig.process("encoder", f"--shm-dir={rig.folder}") as encoder:
            async with (
                reader_of(rig.engine, shm_dir=rig.folder) as reader,
                AsyncClient(encoder=encoder.address) as client,
            ):
                [segment] = rig.folder.glob("mmhandoff-*")
                stream = reader.generate((await client.encode(request(SLOW), early=True)).handoff)
                reading = asyncio.create_task(stream.result())
                await eventually(lambda: rig.engine.num_windows)
                assert segment.name in maps.read_text()
                if ends_by == "cancel":
                    reading.cancel()
                    await asyncio.wait([reading])
                encoder.process.kill()
                await asyncio.gather(reading, return_exceptions=True)
                await eventually(lambda: segment.name not in maps.read_text())
    finally:
        gc.enable()


def test_an_encoder_that_is_stopped_removes_its_own_segment(rig):
    with rig.process("encoder", f"--shm-dir={rig.folder}") as encoder:
        assert encoder.address
        assert list(rig.folder.glob("mmhandoff-*"))
    assert encoder.process.returncode == 0
    assert not list(rig.folder.glob("mmhandoff-*"))


async def test_a_busy_encoder_is_not_taken_for_a_dead_one(rig):
    with rig.process("encoder") as encoder:
        async with rig.here() as client, AsyncClient(encoder=encoder.address) as remote:
            video = recipe(4, busy_seconds=7)
            async with await remote.encode(request(video)) as handoff:
                answer = await client.generate(handoff, request()).result()
    assert answer.token_ids == rig.expected(video)


async def test_a_nixl_read_that_was_given_up_cannot_land_in_another_requests_rows(rig, monkeypatch):
    wait, thaw = NixlReceiver._wait, asyncio.Event()
    flags = "--nixl", f"--max-held-bytes={64 << 20}"
    ours, theirs = recipe(1 << 14, seed=1), recipe(1 << 14, seed=2)
    with rig.process("encoder", *flags) as encoder:

        def freeze_after_one_read(*args):
            wait(*args)
            encoder.process.send_signal(signal.SIGSTOP)
            monkeypatch.setattr(NixlReceiver, "_wait", wait)

        async with rig.here("nixl") as client, AsyncClient(encoder=encoder.address) as remote:
            handoff = (await remote.encode(request(theirs))).handoff
            monkeypatch.setattr(NixlReceiver, "_wait", freeze_after_one_read)
            with pytest.raises(UnavailableError):
                await client.generate(handoff).result()

            # The next request's rows take the same buffer, and wait there while the read lands.
            rig.engine.num_windows, rig.engine.after_window = 0, thaw.wait
            answering = asyncio.create_task(rig.answers(client, ours))
            await eventually(lambda: rig.engine.num_windows)
            await asyncio.sleep(1)
            encoder.process.send_signal(signal.SIGCONT)
            await asyncio.sleep(1.5)
            again = asyncio.create_task(client.generate(handoff, request()).result())
            await eventually(lambda: rig.engine.num_windows == 2 or again.done())
            thaw.set()
            await answering
            assert (await again).token_ids == rig.expected(theirs)


async def test_a_burst_of_prompts_with_many_items_is_served(rig):
    videos = [recipe(1, seed=seed) for seed in range(200)]
    with rig.process("encoder") as encoder, rig.process("prefill") as prefill:
        async with (
            AsyncClient(encoder=encoder.address, prefill=prefill.address) as client,
            await client.encode(request(*videos)) as handoff,
        ):
            calls = (client.generate(handoff, request()).result() for _ in range(20))
            answers = await asyncio.gather(*calls)
    assert {answer.token_ids for answer in answers} == {rig.expected(*videos)}
