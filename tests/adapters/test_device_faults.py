"""A fault that torch raises ends its request, and the service only if the device is lost."""

import pytest
import torch

from mmhandoff.core import InternalError, UnavailableError
from tests.support.chats import ask, image
from tests.support.refusals import refused
from tests.support.services import here

ILLEGAL = "CUDA error: an illegal memory access was encountered"


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize("side", ["encoder", "prefill"])
async def test_only_a_fault_that_lasts_is_the_engines_death(qwen, files, monkeypatch, side):
    """A CPU has no such faults, so a hook raises them, and the device's answer is replaced."""
    encoder, engine = qwen.new_encoder(), qwen.new_engine()
    model = encoder._model if side == "encoder" else engine._language._model
    module = model.model.visual if side == "encoder" else model.model.language_model
    request = ask(image(files.picture()))
    async with here(encoder, engine, encoder={"inline_bytes": 1 << 20}) as client:
        hook = module.register_forward_pre_hook(raising(torch.OutOfMemoryError("out of memory")))
        with hook, refused("internal.failure", "out of memory", kind=InternalError):
            await client.chat(request).result()
        assert (await client.chat(request).result()).finish_reason == "length"

        module.register_forward_pre_hook(raising(RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")))
        monkeypatch.setattr(torch.cpu, "synchronize", raising(torch.AcceleratorError(ILLEGAL)))
        with refused("engine.dead", ILLEGAL, kind=UnavailableError):
            await client.chat(ask(image(files.picture(1)))).result()
