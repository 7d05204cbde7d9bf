"""Draws the clip that `make run` asks about: a red circle crossing a white frame."""

from __future__ import annotations

import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _HEIGHT, _FPS, _SECONDS, _RADIUS = 480, 360, 24, 4, 70


def draw(path: Path) -> None:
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


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
