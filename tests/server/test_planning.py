"""The encoder under load, with real models and files. Work is counted and gated, never timed."""

import asyncio
import io
import threading
import weakref
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import cache

import pytest
from PIL import Image

from mmhandoff.core.errors import InvalidRequestError, LeaseLostError
from mmhandoff.media import VideoPlan
from tests.media import clips, long_clips
from tests.support import services
from tests.support.chats import ask, image, noise, video
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import eventually, until_metric, until_nothing_is_held

long_clip = cache(long_clips.make)
MIB = 1 << 20


class Watch:
    """Counts a back end's work. While a gate is shut, the work behind it stands still."""

    def __init__(self, encoder, monkeypatch):
        self.num_frames = self.num_pieces = self.num_decoding = self.num_ended = 0
        self.batches, self.pieces_alive = [], weakref.WeakValueDictionary()
        self.decoder_gate, self._tower_turns = threading.Event(), None
        self.decoder_gate.set()
        self._plan, self._run_tower, frames = encoder.plan, encoder.run_tower, VideoPlan.frames
        monkeypatch.setattr(encoder, "plan", self.plan)
        monkeypatch.setattr(encoder, "run_tower", self.run_tower)
        monkeypatch.setattr(VideoPlan, "frames", lambda *given: self._frames(frames(*given)))

    def shut_tower(self):
        self._tower_turns = threading.Semaphore(0)

    def let_tower_run(self, num_batches=10_000):
        if self._tower_turns:
            self._tower_turns.release(num_batches)

    def plan(self, *given):
        plan = yield from self._plan(*given)
        return replace(plan, pieces=self._pieces(plan.pieces))

    def run_tower(self, pieces, into):
        self.batches.append([piece.grid for piece in pieces])
        assert self._tower_turns is None or self._tower_turns.acquire(timeout=60)
        return self._run_tower(pieces, into)

    def _frames(self, frames):
        with closing(frames):
            while not self.decoder_gate.wait(0.001):
                yield None  # as a decoder does while it passes over packets
            for frame in frames:
                self.num_frames += frame is not None
                yield frame

    def _pieces(self, pieces):
        self.num_decoding += 1
        try:
            yield from map(self._counted, pieces)
        finally:
            pieces.close()
            self.num_decoding -= 1
            self.num_ended += 1

    def _counted(self, piece):
        if piece:
            self.num_pieces += 1
            self.pieces_alive[id(piece)] = piece.pixels
        return piece


@pytest.fixture
def watched(qwen, monkeypatch):
    @asynccontextmanager
    async def start(model=qwen, **settings):
        watch = Watch(model.encoder, monkeypatch)
        async with services.here(model.encoder, model.engine, settings) as client:
            try:
                yield client, watch
            finally:
                watch.decoder_gate.set()
                watch.let_tower_run()

    return start


def clip_request(data, pixels=25_165_824, **fields):
    options = {"videos_kwargs": {"size": {"longest_edge": pixels}}}
    return ask({"type": "video", "video": data}, mm_processor_kwargs=options, **fields)


def twenty_pieces(**fields):
    """120 frames of 288x288, which is three frame groups to a piece."""
    return clip_request(long_clip(60, 288, 288, 2, 12), **fields)


async def pixel_bytes(client):
    return (await client.encoder_info()).pixel_bytes


async def test_an_early_handoff_returns_before_any_sampled_frame_is_decoded(watched, qwen, files):
    request = ask(video(files.clip()), mm_processor_kwargs={"fps": 2})
    async with watched() as (client, watch):
        watch.decoder_gate.clear()
        async with await client.encode(request, early=True, timeout=30) as handoff:
            assert (watch.num_frames, watch.batches) == (0, [])
            watch.decoder_gate.set()
            answer = await client.generate(handoff, request).result()
    assert watch.num_frames == 6
    assert differences(answer, qwen.oracle.answer(request)) == []


async def test_text_and_images_pass_a_video_that_is_slow_to_decode(watched, qwen, files):
    cached, new = ask(image(files.picture(0))), ask(image(files.picture(1)))
    async with watched(decode_threads=1) as (client, watch):
        await client.chat(cached).result()
        watch.decoder_gate.clear()
        long = asyncio.create_task(client.encode(twenty_pieces()))
        await eventually(lambda: watch.num_decoding)
        for request in ask("Hello"), cached, new:
            answer = await client.chat(request, timeout=30).result()
            assert differences(answer, qwen.oracle.answer(request)) == []
        assert not long.done()
        watch.decoder_gate.set()
        assert (await long).handoff.items[0].grid.t == 60


async def test_text_and_images_pass_a_video_that_fills_the_tower(watched, files):
    cached = ask(image(files.picture(0)))
    async with watched() as (client, watch):
        await client.chat(cached).result()
        watch.shut_tower()
        long = asyncio.create_task(client.encode(twenty_pieces()))
        await eventually(lambda: watch.num_pieces >= 3)
        for request in ask("Hello"), cached:
            await client.chat(request, timeout=30).result()

        new = asyncio.create_task(client.chat(ask(image(files.picture(1))), timeout=30).result())
        await eventually(lambda: watch.num_ended == 2)
        watch.let_tower_run(2)  # the batch that had begun, and one more
        await new
        assert not long.done()
        watch.let_tower_run()
        await long


@pytest.mark.parametrize("how", ["cancel", "deadline", "release"])
async def test_decoding_stops_within_a_few_pieces_once_nobody_wants_it(watched, how):
    request = twenty_pieces()
    async with watched() as (client, watch):
        watch.shut_tower()
        timeout = 2 if how == "deadline" else None
        call = asyncio.create_task(client.encode(request, early=how == "release", timeout=timeout))
        if how == "deadline":
            with refused("rpc.deadline_exceeded"):
                await call
        else:
            await eventually(lambda: watch.batches)
            call.cancel() if how == "cancel" else await client.release((await call).handoff)
        await eventually(lambda: not watch.num_decoding)
        watch.let_tower_run()
        await until_nothing_is_held(client)
        await eventually(lambda: not watch.pieces_alive)
        assert await pixel_bytes(client) == 0
    assert watch.num_pieces <= 3
    assert watch.num_frames <= 4 * 6
    assert len(watch.batches) <= 1


async def test_a_long_1080p_clip_holds_a_few_pieces_however_slow_the_tower(watched):
    request = clip_request(long_clip(120, 1920, 1080, 2, 6))
    async with watched() as (client, watch):
        watch.shut_tower()
        async with await client.encode(request, early=True) as handoff:
            assert handoff.items[0].grid.t == 120
            for num_batches in range(1, 6):
                await eventually(lambda: watch.num_pieces > num_batches)  # noqa: B023
                assert len(watch.pieces_alive) <= 3
                held = sum(pixels.nbytes for pixels in list(watch.pieces_alive.values()))
                assert 0 < held < await pixel_bytes(client) < 256 * MIB  # whole, it is 1,424 MiB
                watch.let_tower_run(1)
            assert watch.num_pieces <= 5 + 3


async def test_135_seconds_of_4k_is_accepted_since_the_model_keeps_25_megapixels(watched):
    request = clip_request(long_clip(135, 3840, 2160, 2, 2))
    async with watched() as (client, watch), await client.encode(request, early=True) as handoff:
        grid = handoff.items[0].grid
        assert grid.t == 135
        assert 20e6 < grid.t * grid.h * grid.w * 2 * 16 * 16 <= 25_165_824
        await eventually(lambda: watch.batches)
        assert (watch.batches[0][0].h, watch.batches[0][0].w) == (grid.h, grid.w)


async def test_a_clip_too_long_for_the_context_is_refused_from_its_plan(watched, tiny):
    part = {"type": "video", "video": long_clip(2, 1280, 720, 30, 6)}
    async with watched(tiny("qwen2_5_vl")) as (client, watch):
        with refused("limit.prompt_tokens", "fps"):
            await client.encode(ask(part))
        assert (watch.num_frames, await pixel_bytes(client)) == (0, 0)
        async with await client.encode(ask(part, mm_processor_kwargs={"fps": 2}), early=True):
            pass


async def test_clips_that_wait_for_room_have_no_pixels(watched):
    metrics, data = services.free_address(), long_clip(10, 288, 288, 2, 10)
    first, *others = [clip_request(data, cache_salt=str(number)) for number in range(4)]
    settings = {"max_held_bytes": MIB, "reserve_seconds": 60, "metrics_listen": metrics}

    async def encode(request):
        async with await client.encode(request):
            pass

    async with watched(**settings) as (client, watch):
        async with await client.encode(first):  # its rows are 810 KiB
            waiting = asyncio.gather(*map(encode, others))
            await until_metric(metrics, "queue_depth:memory", lambda depth: depth == 3)
            assert (watch.num_frames, await pixel_bytes(client)) == (20, 0)
        await waiting
    assert watch.num_frames == 4 * 20


async def test_a_truncated_jpeg_fails_alone_and_names_its_field(watched, qwen, files):
    Image.fromarray(noise(0, 64, 96)).save(file := io.BytesIO(), "JPEG")
    truncated = {"type": "image", "image": file.getvalue()[:-1500]}
    good = [ask(image(files.picture(seed))) for seed in range(4)]
    bad = ask("Compare:", image(files.picture(0)), truncated)
    async with watched() as (client, _):
        *answers, error = await asyncio.gather(
            *(client.chat(request).result() for request in [*good, bad]), return_exceptions=True
        )
        await until_nothing_is_held(client)
    assert isinstance(error, InvalidRequestError)
    assert (error.rule, error.field) == ("media.undecodable", "messages[0].content[2]")
    for request, answer in zip(good, answers, strict=True):
        assert differences(answer, qwen.oracle.answer(request)) == []


@pytest.fixture(scope="module")
def mispredicted(qwen, tmp_path_factory):
    """A request, and the one-process answer for the same file without its broken last frame."""
    folder, data = tmp_path_factory.mktemp("mispredicted"), clips.mispredicted()
    (folder / "given.mp4").write_bytes(data)
    (folder / "sound.mp4").write_bytes(clips.remux(data, "mp4", lambda packets: packets[:-1]))
    given, sound = (
        ask(video(folder / name), mm_processor_kwargs={"fps": 10})
        for name in ("given.mp4", "sound.mp4")
    )
    return given, qwen.oracle.answer(sound)


async def test_a_mispredicted_file_gives_the_right_answer_through_chat(watched, mispredicted):
    request, expected = mispredicted
    async with watched() as (client, watch):
        assert differences(await client.chat(request).result(), expected) == []
        await until_nothing_is_held(client)
    assert watch.num_ended == 2


async def test_without_early_the_encoder_plans_again_by_itself(watched, mispredicted):
    request, expected = mispredicted
    async with watched() as (client, watch), await client.encode(request) as handoff:
        assert differences(await client.generate(handoff, request).result(), expected) == []
    assert watch.num_ended == 2


async def test_a_mispredicted_early_handoff_is_lost_and_the_next_is_right(watched, mispredicted):
    """With copies, as another process would have, since a client encodes its own handoff again."""
    request, expected = mispredicted
    async with watched() as (client, watch):
        watch.decoder_gate.clear()
        async with await client.encode(request, early=True) as handoff:
            watch.decoder_gate.set()
            with refused("lease.mispredicted", kind=LeaseLostError):
                await client.generate(replace(handoff), request).result()
        async with await client.encode(request, early=True) as handoff:
            answer = await client.generate(replace(handoff), request).result()
    assert differences(answer, expected) == []
