"""The code that runs only for a GPU's tensors, on stand-ins for those and for their stream."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from mmhandoff.adapters.models import bus
from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.transformers.towers import write_rows
from mmhandoff.core.tensor import ROW_DTYPES


class OnDevice(torch.Tensor):
    is_cuda = True


class Stream(TorchFunctionMode):
    """A copy that does not block is made at the worst time: only once it is waited for."""

    def __init__(self):
        super().__init__()
        self.queued, self.num_bytes = [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("non_blocking"):
            return self.queued.append(args)
        return function(*args, **kwargs or {})

    def synchronize(self):
        while self.queued:
            self.num_bytes += torch.Tensor.copy_(*self.queued.pop(0)).nbytes


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(bus, "_pinned", torch.zeros(2, 24, dtype=torch.uint8).unbind)
    with Stream() as stream:
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
        yield stream


def numbered(num_rows):
    return torch.arange(1, 1 + 4 * num_rows).view(num_rows, 4).to(torch.bfloat16)


@pytest.mark.parametrize("num_rows", [0, 1, 3, 6, 7, 50])
def test_no_buffer_is_touched_while_it_crosses_the_bus(stream, num_rows):
    sent = numbered(num_rows)
    there, back = torch.zeros_like(sent).as_subclass(OnDevice), torch.zeros_like(sent)
    bus.copy_rows(there, sent)
    assert torch.equal(there, sent)
    bus.copy_rows(back, -there)
    assert torch.equal(back, -sent)
    assert stream.num_bytes == 2 * sent.nbytes


def test_one_buffer_in_place_of_two_is_noticed(stream, monkeypatch):
    monkeypatch.setattr(bus, "_pinned", lambda: [torch.zeros(24, dtype=torch.uint8)] * 2)
    sent = numbered(50)
    bus.copy_rows(there := torch.zeros_like(sent).as_subclass(OnDevice), sent)
    assert not torch.equal(there, sent)


@pytest.mark.parametrize("num_levels", [1, 4])
def test_a_towers_rows_cross_once_and_are_joined_only_if_they_have_levels(stream, num_levels):
    levels = [(numbered(9) + level).as_subclass(OnDevice) for level in range(num_levels)]
    slots = [np.zeros((count, 4 * num_levels), ROW_DTYPES["bfloat16"]) for count in (7, 2)]
    first, second = write_rows(levels, [7, 2], slots)
    wanted = torch.cat(levels, dim=1)
    assert torch.equal(torch.cat(list(map(to_torch, slots))), wanted)
    assert torch.equal(torch.cat([first.owner, second.owner]), wanted)
    assert stream.num_bytes == wanted.nbytes
    assert (first.address == levels[0].data_ptr()) == (num_levels == 1)
