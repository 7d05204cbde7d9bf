"""What the benchmarks of long videos share: their clips, their request and their encoder."""

import os
import secrets
from subprocess import DEVNULL

from tests.media import long_clips
from tests.support import services
from tests.support.chats import ask, video

CORES = len(os.sched_getaffinity(0))
BUDGET = {"shortest_edge": 4096, "longest_edge": 25_165_824}  # as Qwen3-VL is published


def clip(*recipe):
    """The path of `long_clips.make(*recipe)`, which is kept for later runs."""
    path = services.ROOT / "build" / "clips" / f"{'-'.join(map(str, recipe))}.mp4"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(".part")).write_bytes(long_clips.make(*recipe))
        draft.rename(path)
    return path


def request(path):
    """A new salt each time keeps the cache cold."""
    options = {"videos_kwargs": {"size": BUDGET}}
    return ask(video(path), "What?", mm_processor_kwargs=options, cache_salt=secrets.token_hex(8))


def model(folder):
    """A tiny tower hides none of the encoder's own costs."""
    from tests.support import tiny_models  # a process that only calls the encoder needs no torch

    return tiny_models.build(folder, text={"max_position_embeddings": 32_768})


def encoder(model):
    return services.service("encoder", model, "--device=cpu", threads=CORES, log=DEVNULL)
