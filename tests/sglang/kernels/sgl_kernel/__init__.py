"""In place of SGLang's compiled kernels, whose wheel needs a GPU.

On a CPU, SGLang has plain torch for nearly all of them. Those that it lacks are written here. Any
other name can be imported, and raises when it is called.
"""

import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from sgl_kernel import mamba


def assign_req_to_token_pool_cpu(requests, table, starts, stops, slots, _width):
    for request, start, own in zip(
        requests, starts.tolist(), slots.split((stops - starts).tolist()), strict=True
    ):
        table[request, start : start + len(own)] = own


def _murmur_hash(seeds, positions, columns):
    """MurmurHash3 of four words: a seed's halves, a position, and each token id."""

    def turned(words, bits):
        return words << bits | words >> 32 - bits

    halves = seeds.view(torch.int64).numpy().view(np.uint32).reshape(-1, 2).T[..., None]
    state = np.zeros((len(seeds), len(columns)), np.uint32)
    for words in (*halves, positions.numpy()[:, None], columns.numpy()):
        state ^= turned(words.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = turned(state, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return torch.from_numpy(state)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*_, **__):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return absent


class _Modules:
    def find_spec(self, name, *_):
        # SGLang has its own `scalar_type`, which it uses if this import fails.
        if name.startswith(f"{__name__}.") and not name.endswith(".scalar_type"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Modules())

# Its modules look these up as they are imported. An operator with no kernel raises when called.
_operators = torch.library.Library(__name__, "FRAGMENT")
_named = {
    name
    for path in Path(find_spec("sglang").origin).with_name("srt").rglob("*.py")
    for name in re.findall(r"torch\.ops\.sgl_kernel\.(\w+_cpu)\b(?!\()", path.read_text())
}
for _name in _named - {"murmur_hash32_cpu"}:
    _operators.define(f"{_name}() -> ()")
_operators.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_operators.impl("murmur_hash32_cpu", _murmur_hash, "CPU")
for _name in _named & vars(mamba).keys():
    setattr(torch.ops.sgl_kernel, _name, getattr(mamba, _name))
