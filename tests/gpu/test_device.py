"""Copies across the bus, and faults on the device."""

import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mmhandoff.adapters.models import bus

ROW_BYTES = 3000  # so that rows straddle the buffers


def rows(num_bytes):
    values = torch.randint(0x3FFF, (num_bytes // ROW_BYTES, ROW_BYTES // 2), dtype=torch.int16)
    return values.view(torch.bfloat16)


@pytest.mark.parametrize("buffers", [0.001, 4.5], ids=["a few", "many"])
def test_rows_cross_the_bus_and_back(gpu, buffers):
    sent, busy = rows(int(buffers * bus._BUFFER_BYTES)), torch.ones(8192, 8192, device="cuda")
    source, on_device, back = sent.clone(), torch.zeros_like(sent, device="cuda"), sent * 0
    busy @ busy  # each copy has to wait for a kernel, which the host must not run ahead of
    bus.copy_rows(on_device, source)
    source.zero_()
    assert torch.equal(on_device.cpu(), sent)
    busy @ busy
    bus.copy_rows(back, on_device.neg_())
    assert torch.equal(back, -sent)


class Crossings(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.on_host = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and args[0].is_cuda != args[1].is_cuda:
            self.on_host.append(args[1] if args[0].is_cuda else args[0])
        return function(*args, **kwargs or {})


def test_100_mib_cross_the_bus_through_16_mib_of_pinned_memory(gpu):
    sent = rows(100 << 20)
    with Crossings() as crossings:
        bus.copy_rows(on_device := torch.empty_like(sent, device="cuda"), sent)
        bus.copy_rows(sent, on_device)
    assert sum(each.nbytes for each in crossings.on_host) == 2 * sent.nbytes
    assert all(each.is_pinned() for each in crossings.on_host)
    used = {each.data_ptr(): each.untyped_storage().nbytes() for each in crossings.on_host}
    assert list(used.values()) == [16 << 20] * 2  # the halves of one allocation


def test_an_assertion_on_the_device_is_a_lasting_fault(gpu):
    program = (
        "import torch\n"
        "from mmhandoff.adapters.transformers.device import watching\n"
        "with watching(torch.device('cuda')):\n"
        "    torch.zeros(1, device='cuda')[torch.tensor([9], device='cuda')].cpu()\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "engine.dead" in done.stderr
