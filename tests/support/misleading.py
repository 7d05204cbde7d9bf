"""Requests whose files have good headers, so that only decoding shows what is wrong."""

from types import SimpleNamespace

from PIL import Image

from tests.media import clips
from tests.support.chats import ask, image, noise, video

DAMAGED_PART = "messages[0].content[1]"


def with_damaged_image(files):
    """A JPEG that stops halfway, with too many rows to go inline."""
    path = files.folder / "truncated.jpg"
    Image.fromarray(noise(0, 320, 320)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return ask("What is", image(path))


def with_mispredicted_videos(files, oracle, *counts):
    """The request, and an oracle that reads the same clips without the frame that is broken.

    Each has a frame fewer than the count in its headers. An encoder is misled by one only once.
    """
    broken, sound = [], []
    for count in counts:
        data = clips.mispredicted(count)
        for parts, kind, content in [
            (broken, "mispredicted", data),
            (sound, "sound", clips.remux(data, "mp4", lambda packets: list(packets)[:-1])),
        ]:
            (path := files.folder / f"{kind}-{count}.mp4").write_bytes(content)
            parts.append(video(path))
    expected = oracle.answer(ask("What is", *sound))
    return ask("What is", *broken), SimpleNamespace(answer=lambda _: expected)
