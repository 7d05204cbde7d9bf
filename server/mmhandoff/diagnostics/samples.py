"""Sample media, for `mmhandoff check` when it is given none, and for `make run`."""

from __future__ import annotations

import sys
import tempfile
import wave
from io import BytesIO
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

_RATE = 16_000  # of the sounds
_WIDTH, _HEIGHT, _FPS, _SECONDS, _RADIUS = 480, 360, 24, 4, 70  # of the clip


def sample_parts(modality: str) -> list[dict[str, Any]]:
    """Two of different shapes where that is cheap, since processors pad one item to another."""
    if modality == "image":
        files = [_picture(320, 192, "red"), _picture(128, 224, "blue")]
    elif modality == "audio":
        files = [_sweep(2.0, 220, 3500), _sweep(1.3, 2800, 330)]
    else:
        with tempfile.TemporaryDirectory() as folder:
            draw_clip(clip := Path(folder, "sample.mp4"))
            files = [clip.read_bytes()]
    return [{"type": modality, modality: data} for data in files]


def draw_clip(path: Path) -> None:
    """A red circle that crosses a white frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    num_frames = _FPS * _SECONDS
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=_FPS)
        stream.width, stream.height, stream.pix_fmt = _WIDTH, _HEIGHT, "yuv420p"
        for x in np.linspace(_RADIUS + 20, _WIDTH - _RADIUS - 20, num_frames):
            picture = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
            ImageDraw.Draw(picture).circle((x, _HEIGHT / 2), _RADIUS, fill="red")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        container.mux(stream.encode())


def _picture(width: int, height: int, colour: str) -> bytes:
    """A circle on a wash of colour, so that no two patches are alike."""
    across, down = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    picture = Image.fromarray(np.dstack([across, down, 255 - across]).astype(np.uint8))
    ImageDraw.Draw(picture).circle((width / 3, height / 3), min(width, height) / 4, fill=colour)
    picture.save(file := BytesIO(), "PNG")
    return file.getvalue()


def _sweep(seconds: float, first_hertz: float, last_hertz: float) -> bytes:
    phase = np.geomspace(first_hertz, last_hertz, int(seconds * _RATE)).cumsum() / _RATE
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((1, 2, _RATE, 0, "NONE", ""))
        writer.writeframes((16_000 * np.sin(2 * np.pi * phase)).astype("<i2").tobytes())
    return file.getvalue()


if __name__ == "__main__":
    draw_clip(Path(sys.argv[1]))
