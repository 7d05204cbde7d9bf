import gc
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.trtllm.encoder import TrtllmEncoder
from mmhandoff.adapters.trtllm.engine import TrtllmEngine
from mmhandoff.core import Limits
from tests.support import tiny_models
from tests.support.oracle import Oracle
from tests.support.services import here
from tests.trtllm import stand_in
from tests.trtllm.stand_in.handles import LEDGER


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Unlike `tiny`, these load no transformers back end, which the engine's pins cannot run."""
    torch.set_num_threads(1)

    @cache
    def build(family):
        # The engine runs the dtype that was saved, and the oracle's tolerance is for float32.
        folder = tiny_models.build(tmp_path_factory.mktemp(family), family, dtype="float32")
        return SimpleNamespace(folder=folder, oracle=Oracle(folder))

    return build


@pytest.fixture
def model(models):
    return models("qwen3_vl")


@pytest.fixture
def flavour():
    return "affected"


@pytest.fixture
def trt(flavour, model, monkeypatch):
    """The stand-in. Whatever a test does with it, each handle must open once and leave no file."""
    monkeypatch.setenv("TLLM_MULTIMODAL_DISAGGREGATED", "0")  # so that it is put back after
    LEDGER.clear()
    with stand_in.installed(flavour) as package, ExitStack() as started:

        def engine(kind):
            def start(folder=model.folder, **arguments):
                made = kind(model=str(folder), **arguments)
                started.callback(made.shutdown)
                return made

            return start

        def back_end(kind):
            def start(settings=(), **arguments):
                defaults = {"name": "tiny", "folder": model.folder, "limits": Limits()}
                made = kind(Backend(**defaults | dict(settings), engine_args=arguments))
                started.callback(made.close)
                return made

            return start

        yield SimpleNamespace(
            package=package,
            llm=engine(package.LLM),
            encoder=engine(package.MultimodalEncoder),
            encoder_back_end=back_end(TrtllmEncoder),
            prefill_back_end=back_end(TrtllmEngine),
        )
    if LEDGER.problems():
        gc.collect()  # a traceback may hold a view
    assert LEDGER.problems() == []


@pytest.fixture
async def client(trt, engine):
    """`engine` is each module's own."""
    async with here(trt.encoder_back_end(), engine) as client:
        yield client
