"""Decodes a file with little memory to spare, and prints the outcome and the MiB that it took.

Usage: python -m tests.media.capped PATH SPARE_MIB NUM_FRAMES LIMITS_JSON. 0 frames is an image,
a negative number streams that many and keeps none, and "audio" decodes a sound.
"""

import json
import resource
import sys
from pathlib import Path

from mmhandoff.core.errors import MMHandoffError
from mmhandoff.core.limits import Limits
from mmhandoff.media import decode_audio, decode_image, decode_video
from tests.media.clips import plan


def status_kib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def main(path, spare_mib, num_frames, limits):
    data, limits = Path(path).read_bytes(), Limits(**json.loads(limits))
    cap = (status_kib("VmData") << 10) + (int(spare_mib) << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    before = status_kib("VmRSS")
    count = 0 if num_frames == "audio" else int(num_frames)

    def spread(info):
        return [n * info.num_frames // abs(count) for n in range(abs(count))]

    try:
        if num_frames == "audio":
            decode_audio(data, 16000, limits)
        elif count > 0:
            decode_video(data, spread, limits)
        elif count:
            for _ in plan(data, spread).frames():
                pass
        else:
            decode_image(data, limits)
        outcome = "decoded"
    except MMHandoffError as error:
        outcome = error.rule
    print(json.dumps([outcome, (status_kib("VmHWM") - before) / 1024]))


if __name__ == "__main__":
    main(*sys.argv[1:])
