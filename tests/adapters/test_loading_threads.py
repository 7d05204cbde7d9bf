"""Once a process has more OpenMP threads than cores, idle or not, they sleep between every op."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.transformers.encoder import TransformersEncoder
from mmhandoff.adapters.transformers.engine import TransformersEngine
from mmhandoff.core import Limits
from tests.support import tiny_models
from tests.support.services import eventually

TEAM = 64


def threads():
    return set(Path("/proc/self/task").iterdir())


@pytest.fixture
def loading_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(TEAM)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.get_num_threads).result()  # which is when a thread takes the count
        yield thread
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", [TransformersEncoder, TransformersEngine])
async def test_loading_leaves_no_idle_team_behind(tmp_path, loading_thread, kind):
    backend = Backend(name="", folder=tiny_models.build(tmp_path), limits=Limits(), device="cpu")
    before = threads()
    loading_thread.submit(kind, backend).result()
    await eventually(lambda: len(threads() - before) < TEAM - 1, seconds=10)
    loading_thread.submit(torch.ones(1 << 22).sum).result()
    assert len(threads() - before) >= TEAM - 1, "a team would not have been seen"
