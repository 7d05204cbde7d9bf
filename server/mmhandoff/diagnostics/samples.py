"""What `mmhandoff check` asks about when it is given no media."""

from __future__ import annotations

import tempfile
import wave
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmhandoff.diagnostics import sample_clip

_RATE = 16_000


def sample_parts(modality: str) -> list[dict[str, Any]]:
    """Two of different shapes where that is cheap, since processors pad one item to another."""
    if modality == "image":
        files = [_picture(320, 192, "red"), _picture(128, 224, "blue")]
    elif modality == "audio":
        files = [_sweep(2.0, 220, 3500), _sweep(1.3, 2800, 330)]
    else:
        with tempfile.TemporaryDirectory() as folder:
            sample_clip.draw(clip := Path(folder, "sample.mp4"))
            files = [clip.read_bytes()]
    return [{"type": modality, modality: data} for data in files]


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
