"""Requests, and the files that they name."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tests.media import clips, sounds


def image(source):
    return {"type": "image_url", "image_url": {"url": str(source)}}


def video(source):
    return {"type": "video_url", "video_url": {"url": str(source)}}


def audio(source):
    return {"type": "audio_url", "audio_url": {"url": str(source)}}


def turn(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def ask(*parts, **fields):
    return {"messages": [turn("user", *parts)], "max_tokens": 4, **fields}


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


@dataclass
class Files:
    folder: Path

    def picture(self, seed=0, width=96, height=64):
        path = self.folder / f"picture-{seed}-{width}x{height}.png"
        if not path.exists():
            Image.fromarray(noise(seed, height, width)).save(path)
        return path

    def clip(self, seed=0, width=96, height=64, count=30, rate=10):
        path = self.folder / f"clip-{seed}-{width}x{height}-{count}-{rate}.mp4"
        if not path.exists():

            def draw(number, *_):
                blocks = noise((seed, number), height // 8, width // 8)
                return blocks.repeat(8, axis=0).repeat(8, axis=1)

            path.write_bytes(clips.encode(count=count, rate=rate, size=(width, height), draw=draw))
        return path

    def sound(self, seed=0, seconds=1.0):
        """A 16-bit WAV at 16 kHz."""
        path = self.folder / f"sound-{seed}-{seconds}.wav"
        if not path.exists():
            samples = sounds.sweeps(seconds, 16000, seed + 1)[:, seed]
            path.write_bytes(sounds.wav((samples * 32768).astype("<i2")))
        return path

    def mixed(self, **fields):
        """A video before an image with as many rows, then a tall image and a second video."""
        return ask(
            "Compare:",
            video(self.clip(0)),
            image(self.picture(0, 192, 96)),
            image(self.picture(1, 32, 96)),
            " and ",
            video(self.clip(1, 64, 64, count=20)),
            "them",
            **{"mm_processor_kwargs": {"fps": 2}} | fields,
        )
