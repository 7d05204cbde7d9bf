"""The order of copies through the two buffers, on a stand-in for a GPU's stream."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mmhandoff.adapters.models import bus


class Stream(TorchFunctionMode):
    """A copy that does not block is made at the worst time: only once it is waited for."""

    def __init__(self):
        super().__init__()
        self.queued = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("non_blocking"):
            return self.queued.append(args)
        return function(*args, **kwargs or {})

    def synchronize(self):
        while self.queued:
            torch.Tensor.copy_(*self.queued.pop(0))


def arrives(move, num_rows, buffers):
    source = torch.arange(1, 1 + 4 * num_rows).view(num_rows, 4).to(torch.bfloat16)
    target = torch.zeros_like(source)
    with Stream() as stream:
        move(bus._pieces(target, source, buffers), stream)
    return torch.equal(target, source)


@pytest.mark.parametrize("num_rows", [0, 1, 3, 6, 7, 50])
@pytest.mark.parametrize("move", [bus._upload, bus._download])
def test_no_buffer_is_touched_while_it_crosses_the_bus(move, num_rows):
    assert arrives(move, num_rows, torch.zeros(2, 24, dtype=torch.uint8).unbind())


def test_one_buffer_in_place_of_two_is_noticed():
    assert not arrives(bus._upload, 50, [torch.zeros(24, dtype=torch.uint8)] * 2)
