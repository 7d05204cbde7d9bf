"""Time and memory of planning and decoding a video, against plain PyAV."""

from __future__ import annotations

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from mmhandoff.core.limits import Limits
from mmhandoff.media import decode_video
from tests.media.clips import plan

RATE = 30
SIZE = (640, 360)
GROUP = 60  # frames from one key frame to the next
LOOP = 10 * RATE  # frames that are encoded; longer clips repeat them
NUM_SAMPLED = 32
REPEATS = 3


def measure() -> dict[str, dict[str, float]]:
    """Sample 32 frames of 640x360 H.264 at 30 fps, with a key frame every 2 s.

    The plain names are for five minutes, where most groups are passed over. `_dense` is for ten
    seconds, where none can be; `decode_full_pyav_threaded` gives PyAV its frame threads too.
    `decode_plan` plans 30 minutes, and `decode_demux_pyav` only reads the same packets.
    """
    loop = _encode_loop()
    median_ms = {}
    for suffix, seconds in (("", 300), ("_dense", 10)):
        data = _repeat(loop, seconds)
        readers = {
            "decode_sampled": _sampled,
            "decode_full_pyav": _full,
            "decode_full_pyav_threaded": lambda data: _full(data, threaded=True),
        }
        spent = {name: [] for name in readers}
        for _ in range(REPEATS):
            results = []
            for name, reader in readers.items():
                start = time.perf_counter()
                results.append(reader(data))
                spent[name].append((time.perf_counter() - start) * 1000)
            if not all(np.array_equal(frames, results[0]) for frames in results[1:]):
                raise RuntimeError("the sampled frames differ from those of a full decode")
        median_ms |= {name + suffix: statistics.median(times) for name, times in spent.items()}
    median_ms |= _planning(_repeat(loop, 1800))
    short, long = (_peak_mib(_repeat(loop, seconds)) for seconds in (60, 600))
    return {
        "median_ms": median_ms,
        "peak_mib": {"decode_1_minute": short, "decode_10_minutes": long},
        "ratio": {"decode_peak_10_minutes_to_1": long / short},
    }


def _planning(data: bytes) -> dict[str, float]:
    def demux() -> int:
        with av.open(io.BytesIO(data)) as source:
            return sum(packet.size > 0 for packet in source.demux(video=0))

    counters = {
        "decode_plan": lambda: plan(data, lambda info: _spread(info.num_frames)).source.num_frames,
        "decode_demux_pyav": demux,
    }
    spent = {name: [] for name in counters}
    for _ in range(REPEATS):
        counts = set()
        for name, counter in counters.items():
            start = time.perf_counter()
            counts.add(counter())
            spent[name].append((time.perf_counter() - start) * 1000)
        if len(counts) > 1:
            raise RuntimeError("the plan does not count the packets that PyAV reads")
    return {name: statistics.median(times) for name, times in spent.items()}


def _spread(num_frames: int) -> list[int]:
    return np.linspace(0, num_frames - 1, NUM_SAMPLED).round().astype(int).tolist()


def _sampled(data: bytes) -> np.ndarray:
    return decode_video(data, lambda info: _spread(info.num_frames), Limits()).frames


def _full(data: bytes, threaded: bool = False) -> np.ndarray:
    """As transformers does it: decode every frame, and convert only the wanted ones."""
    with av.open(io.BytesIO(data)) as source:
        stream = source.streams.video[0]
        if threaded:
            stream.thread_type = "AUTO"
        wanted = set(_spread(stream.frames))
        kept = [frame for index, frame in enumerate(source.decode(stream)) if index in wanted]
        return np.stack([frame.to_ndarray(format="rgb24") for frame in kept])


def _encode_loop() -> bytes:
    """A slow pan over a blotchy scene."""
    width, height = SIZE
    blotches = np.random.default_rng(0).integers(256, size=(height // 8, 160, 3), dtype=np.uint8)
    scene = av.VideoFrame.from_ndarray(blotches).to_ndarray(width=1280, height=height)
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        options = {"preset": "veryfast", "x264-params": f"keyint={GROUP}:scenecut=0"}
        stream = output.add_stream("libx264", RATE, options, width=width, height=height)
        for number in range(LOOP):
            view = np.ascontiguousarray(scene[:, 2 * number : 2 * number + width])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        output.mux(stream.encode())
    return file.getvalue()


def _repeat(loop: bytes, seconds: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        for turn in range(seconds * RATE // LOOP):
            with av.open(io.BytesIO(loop)) as source:
                original = source.streams.video[0]
                if not turn:
                    stream = output.add_stream_from_template(original)
                shift = int(turn * LOOP / (RATE * original.time_base))
                for packet in source.demux(original):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        output.mux(packet)
    return file.getvalue()


def _peak_mib(data: bytes) -> float:
    """What a decode adds to a fresh process that already holds the clip's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        path.write_bytes(data)
        command = [sys.executable, "-m", "tests.media.capped", path, "4096", str(NUM_SAMPLED), "{}"]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    outcome, mib = json.loads(printed)
    if outcome != "decoded":
        raise RuntimeError(f"the clip was refused: {outcome}")
    return mib


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
