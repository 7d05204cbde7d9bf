"""An encoder whose tower's output is already on the device, and goes on by the product's code."""

import json
import time
from pathlib import Path

import torch

from mmhandoff.adapters.transformers.towers import write_rows
from tests.support import pieces, synthetic

LEVELS = 4


def output(num_rows, width, seed, device):
    """`[levels, rows, hidden]` of finite bfloat16, which vary along all three and with the seed."""
    firsts = torch.arange(LEVELS * num_rows, device=device) * 251 + seed
    columns = torch.arange(width // LEVELS, dtype=torch.int16, device=device)
    bits = (firsts & 0x3FFF).to(torch.int16).view(LEVELS, num_rows, 1) + columns
    return bits.bitwise_and_(0x3FFF).view(torch.bfloat16)


class Encoder(pieces.Encoder):
    """A recipe's rows come once its file `wait_for` exists. That file then gets the time."""

    batch_patches = 16_384  # the built-in encoder's, on a GPU

    def __init__(self, backend):
        super().__init__(backend)
        self._device = backend.device

    def plan(self, media, options, exact):
        spec = json.loads(media.content)
        num_rows = spec["cells"] * spec["steps"]
        self._levels = output(num_rows, self.model.row_width, spec["seed"], self._device)
        torch.get_device_module(self._device).synchronize()
        return super().plan(media, options, exact)

    def run_tower(self, batch, into):
        spec, step = batch[0].pixels
        if not step:
            synthetic.wait_for(spec["wait_for"])
            Path(spec["wait_for"]).write_text(str(time.monotonic()))
        counts, first = list(map(len, into)), step * spec["cells"]
        return write_rows(self._levels[:, first : first + sum(counts)].unbind(), counts, into)
