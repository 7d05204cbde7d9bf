import os
from functools import cache

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # as in mmhandoff.cli.main, for services that run here

import pytest
from hypothesis import settings

from mmhandoff.adapters.interface import Backend
from mmhandoff.core import Limits
from tests.support import services
from tests.support.chats import Files
from tests.support.rig import Rig

os.environ.update(services.UCX_ON_LOOPBACK)
os.environ["OMP_WAIT_POLICY"] = "passive"  # threads that spin would slow the other test process
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Tiny models by family, each built and loaded once. torch is imported only when it is used."""
    import torch

    from mmhandoff.adapters.transformers.encoder import TransformersEncoder
    from mmhandoff.adapters.transformers.engine import TransformersEngine
    from tests.support import checkpoints, tiny_models
    from tests.support.oracle import Oracle

    torch.set_num_threads(1)

    class Tiny:
        def __init__(self, family, template=None, dtype="bfloat16"):
            folder = tmp_path_factory.mktemp(family)
            if family in tiny_models.FAMILIES:
                self.folder = tiny_models.build(folder, family, template=template, dtype=dtype)
            else:
                self.folder = checkpoints.build(folder, family)
            self.oracle = Oracle(self.folder)
            self.encoder = self.new_encoder()
            self.engine = self.new_engine()

        def new_encoder(self, **settings):
            return TransformersEncoder(self._backend(settings))

        def new_engine(self, **settings):
            return TransformersEngine(self._backend(settings))

        def _backend(self, settings):
            defaults = {"name": "tiny", "folder": self.folder, "limits": Limits(), "device": "cpu"}
            return Backend(**defaults | settings)

    return cache(Tiny)


@pytest.fixture(scope="session")
def qwen(tiny):
    return tiny("qwen3_vl")


@pytest.fixture(scope="session")
def qwen_services(qwen):
    """The addresses of the tiny Qwen3-VL's services, which are separate processes."""
    with services.both(qwen.folder, "--device=cpu", prefill_flags=["--chunk-tokens=16"]) as found:
        yield found


@pytest.fixture
def rig(tmp_path):
    """Synthetic back ends whose rows are 1 KiB each, and a private folder for shared memory."""
    return Rig(tmp_path)
