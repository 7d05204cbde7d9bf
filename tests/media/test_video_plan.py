import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from av.video.codeccontext import VideoCodecContext

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.limits import Limits
from mmhandoff.media import MispredictedError, plan_video
from mmhandoff.media.display import Display
from mmhandoff.media.track import PACKETS_PER_PAUSE, Track
from tests.media.clips import (
    encode,
    every_frame,
    mispredicted,
    numbers,
    ordinary,
    packet_spans,
    picture,
    plain_decode,
    plan,
    read,
    zeroed,
)

WANTED = [0, 5, 5, 26, 50]


def frames_of(planned):
    return np.stack([frame for frame in planned.frames() if frame is not None])


def gradual():
    """Its key frames only begin a refresh, so the quick decoder stops at the first it seeks to."""
    return encode(options={"x264-params": "keyint=12:intra-refresh=1:bframes=0:scenecut=0"})


@contextmanager
def counting_decoders():
    """Yield a count of the decoders made since, with no help from the garbage collector."""

    def count():
        return sum(type(thing) is VideoCodecContext for thing in gc.get_objects())

    gc.disable()
    try:
        before = count()
        yield lambda: count() - before
    finally:
        gc.enable()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("mpegts", "libx265"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")],
)
def test_a_plan_and_its_frames_are_those_of_decode_video(container, codec, exact):
    data = ordinary(container, codec)
    planned, clip = plan(data, WANTED, exact), read(data, WANTED)
    assert (planned.source, planned.indices, planned.times) == (
        clip.source,
        clip.indices,
        clip.times,
    )
    assert np.array_equal(frames_of(planned), clip.frames)
    assert np.array_equal(clip.frames, plain_decode(data)[WANTED])


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 1), (4, 2), (64, 4)])
def test_a_decoder_takes_at_most_half_the_cores(cores, threads, monkeypatch):
    counts = []
    hurry = Track.hurry

    def spy(self):
        hurry(self)
        counts.append(self.decoder.thread_count)

    monkeypatch.setattr(Track, "hurry", spy)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert numbers(frames_of(plan(ordinary(), WANTED))) == WANTED
    assert counts == [threads]
    with pytest.raises(MispredictedError):
        frames_of(plan(mispredicted(), WANTED))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_planning_decodes_only_the_first_frame_and_asks_for_no_memory(container, decoded):
    assert set(plan_video(ordinary(container), every_frame, Limits())) == {None}
    assert decoded == [0, 1, 2]  # It waits for two packets that might show before it.


def test_planning_a_transport_stream_also_decodes_its_last_group(decoded):
    plan(ordinary("mpegts"))
    assert decoded == [0, 1, 2, *range(48, 60)]


@pytest.mark.parametrize(("container", "exact"), [("mp4", True), ("mpegts", False)])
def test_planning_asks_for_memory_once_before_it_decodes_more(container, exact, decoded):
    planning = plan_video(ordinary(container), every_frame, Limits(), exact=exact)
    asked = [(step, len(decoded)) for step in planning if step is not None]
    assert len(decoded) > 3
    assert asked == [(plan(ordinary(container)).decoder_bytes, 3)]


def test_a_plan_does_not_limit_the_pixels_that_it_never_holds():
    assert list(plan_video(ordinary(), every_frame, Limits(max_video_pixels=1)))


@pytest.mark.parametrize(
    ("container", "codec", "exact"),
    [("mp4", "libx264", False), ("mp4", "libx264", True), ("mpegts", "libx265", False)],
)
def test_no_step_reads_many_packets_or_decodes_more_than_one(
    container, codec, exact, decoded, monkeypatch
):
    data = encode(container, codec, count=3 * PACKETS_PER_PAUSE, size=(32, 32))
    planned = plan(data, [0], exact)
    seen = []
    packets = Track.packets
    monkeypatch.setattr(
        Track, "packets", lambda self: (seen.append(1) or found for found in packets(self))
    )

    def work(steps):
        """The packets that each step reads and decodes."""
        marks = [(len(seen), len(decoded))]
        marks += [(len(seen), len(decoded)) for _ in steps]
        return np.diff([*marks, (len(seen), len(decoded))], axis=0)

    planning = work(plan_video(data, lambda _: [0], Limits(), exact=exact))
    assert planning[0, 1] <= 4  # the first frame
    for steps in (planning[1:], work(planned.frames())):
        assert steps[:, 0].max() <= PACKETS_PER_PAUSE + 1
        assert steps[:, 1].max() <= 1


@pytest.mark.parametrize("exact", [False, True])
def test_closing_the_frames_stops_decoding_and_frees_the_decoder(exact, decoded):
    data = ordinary()
    with counting_decoders() as alive:
        planned = plan(data, exact=exact)
        assert alive() == 0
        decoded.clear()
        frames = planned.frames()
        next(frame for frame in frames if frame is not None)
        assert alive() == 1
        frames.close()
        assert alive() == 0
    assert len(decoded) <= 3 + 3  # Each further thread reads one packet ahead.


def test_closing_a_scan_frees_its_decoder(decoded):
    data = ordinary()
    with counting_decoders() as alive:
        planning = plan_video(data, every_frame, Limits(), exact=True)
        next(_ for _ in planning if len(decoded) > 20)
        assert alive() == 1
        planning.close()
        assert (alive(), len(decoded)) == (0, 21)


def test_one_decoder_lives_at_a_time_and_an_error_keeps_none():
    data = mispredicted(14)
    with counting_decoders() as alive:
        counts = set()
        with pytest.raises(MispredictedError) as caught:
            for number, _ in enumerate(plan(data, [0]).frames()):
                counts |= {alive()} if number % 6 == 0 else set()
        assert (counts, alive()) == ({1}, 0), caught


def test_each_step_may_run_on_another_thread():
    frames = plan(ordinary(), WANTED).frames()
    given = []
    while not given or given[-1] is not StopIteration:
        with ThreadPoolExecutor(1) as thread:
            given.append(thread.submit(next, frames, StopIteration).result())
    assert numbers(np.stack([frame for frame in given[:-1] if frame is not None])) == WANTED


def test_a_scan_that_bears_the_plan_out_lets_the_frames_go_on(decoded):
    data = gradual()
    assert np.array_equal(frames_of(plan(data, WANTED)), plain_decode(data)[WANTED])
    assert set(decoded) == set(range(60))  # It did scan.


def test_a_frame_already_given_must_be_the_one_that_the_scan_finds(monkeypatch):
    show, flips = Display.show, iter([1])
    monkeypatch.setattr(Display, "show", lambda *given: show(*given) ^ next(flips, 0))
    with pytest.raises(MispredictedError, match="wrong frames"):
        frames_of(plan(gradual(), WANTED))


def test_a_file_may_contradict_its_plan_after_the_last_frame():
    planned, given = plan(mispredicted(), WANTED), []
    with pytest.raises(MispredictedError, match=r"has 59 frames.*promise 60"):
        given.extend(frame for frame in planned.frames() if frame is not None)
    assert numbers(np.stack(given)) == WANTED
    exact = plan(mispredicted(), WANTED, exact=True)
    assert (planned.source.num_frames, exact.source.num_frames) == (60, 59)
    assert numbers(frames_of(exact)) == WANTED


def test_damage_is_reported_as_damage_when_the_frames_reach_it():
    planned = plan(zeroed(encode(options={"x264-params": "keyint=12:bframes=0"}), 26), [29])
    with pytest.raises(InvalidRequestError, match=r"media\.damaged"):
        frames_of(planned)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4", "libvpx-vp9"])
def test_a_lost_start_is_noticed_while_planning(codec):
    assert plan(zeroed(ordinary("mp4", codec), 0)).source.num_frames == 48


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
def test_a_cut_off_transport_stream_is_noticed_while_planning(codec):
    def grainy(number, width, height):
        noise = np.random.default_rng(number).integers(64, size=(height, width, 3), dtype=np.uint8)
        return picture(number, width, height) ^ noise

    whole = encode("mpegts", codec, count=26, size=(384, 128), draw=grainy)
    for offset, size in packet_spans(whole)[21:]:
        data = whole[: offset + size // 2]
        assert plan(data) == plan(data, exact=True)
