"""The real encoder, with a vision tower that a test can stop. As a module, it is that process."""

import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.support import services
from tests.support.chats import ask, video
from tests.support.meters import Meters

_SERIALS = count()


def long_video(files, seed, *parts, **fields):
    """It has 1,280 rows, which is three stretches."""
    options = {"fps": 10}
    clip = video(files.clip(seed, 256, 256, count=40))
    return ask(clip, *parts, mm_processor_kwargs=options, **fields)


class GatedEncoder(services.Process, Meters):
    def __init__(self, checkpoint, folder):
        Meters.__init__(self, [page := services.free_address()])
        self._gate = folder / "gate"
        command = [services.ROOT / ".venv/bin/python", "-m", __name__, self._gate, "encoder"]
        command += ["--model", checkpoint, "--device=cpu", "--batch-patches=1", "--inline-bytes=0"]
        command += ["--listen=127.0.0.1:0", "--bulk-listen=127.0.0.1:0", "--drain-seconds=0"]
        super().__init__([*command, f"--metrics-listen={page}", "--lease-seconds=3600"])

    @contextmanager
    def stopping_after(self, num_rows):
        """The tower begins no piece once it has made so many."""
        (draft := self._gate.with_suffix(".new")).write_text(f"{next(_SERIALS)} {num_rows}")
        draft.replace(self._gate)
        try:
            yield
        finally:
            self._gate.unlink()

    @property
    def rows_sent(self):
        return self.metric("row_bytes_total") / 1024


def main():
    from mmhandoff.adapters.transformers.encoder import TransformersEncoder
    from mmhandoff.cli.main import main as command

    gate, run_tower, made = Path(sys.argv.pop(1)), TransformersEncoder.run_tower, {}

    def is_open(num_rows):
        try:
            serial, most = gate.read_text().split()
        except FileNotFoundError:
            return True
        if has_room := made.setdefault(serial, 0) < int(most):
            made[serial] += num_rows
        return has_room

    def gated(self, pieces, into):
        while not is_open(sum(map(len, into))):
            time.sleep(0.01)
        return run_tower(self, pieces, into)

    TransformersEncoder.run_tower = gated
    command()


if __name__ == "__main__":
    main()
