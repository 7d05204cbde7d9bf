"""The soak's requests, each with the answer of transformers in one process."""

import copy
import secrets
from itertools import count

from mmhandoff.client.upload import ranked
from tests.support.chats import ask, image, video
from tests.support.oracle import Oracle

_EVERY_FRAME = {"mm_processor_kwargs": {"fps": 10}}


def requests_and_answers(model, files):
    """All the cases, and those of them with one video that is long enough for three encoders."""
    bodies = [ask("What is"), files.mixed(), files.mixed(video_pruning_rate=0.5)]
    for seed in range(6):
        clip = video(files.clip(seed, 256, 192))
        bodies += [
            ask(image(files.picture(seed, 96 + 64 * seed, 64 + 32 * seed)), "What is"),
            ask(clip, "What is", mm_processor_kwargs={"fps": 4}, max_tokens=12),
            ask(clip, "them", mm_processor_kwargs={"fps": 2}, video_pruning_rate=0.3),
        ]
    # These overlap, so that requests with different leads want the same items at once.
    pages = [image(files.picture(seed, 160, 128)) for seed in range(18)]
    bodies += [ask(*pages[first : first + 12], "Compare:") for first in (0, 3, 6)]
    # Six pieces and four. In the same request, one of them is usually split by a peer.
    long, shorter = (video(files.clip(6, 256, 192, frames)) for frames in (55, 36))
    bodies += [
        ask(long, pages[0], shorter, "them", **_EVERY_FRAME),
        ask(shorter, long, "them", **_EVERY_FRAME, video_pruning_rate=0.6),
        ask(long, "What is", **_EVERY_FRAME),
        ask(long, "What is", **_EVERY_FRAME, video_pruning_rate=0.5),
    ]
    oracle = Oracle(model)
    cases = [(body, oracle.answer(body)) for body in bodies]
    return cases, cases[-2:]


def led_by(lead, addresses, body):
    """With cold caches, and a uuid on its one video that makes the encoder at `lead` its home."""
    body = copy.deepcopy(body) | {"cache_salt": secrets.token_hex(8)}
    uuid = next(str(n) for n in count() if ranked(str(n).encode(), addresses)[0] == lead)
    body["messages"][0]["content"][0]["uuid"] = uuid
    return body
