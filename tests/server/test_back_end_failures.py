"""What an encoder's back end raises on another thread fails its own request, and no other."""

import asyncio

import pytest

from mmhandoff.core import InternalError
from tests.support.refusals import refused
from tests.support.services import until_nothing_is_held
from tests.support.synthetic import recipe, request


@pytest.mark.parametrize("method", ["prepare", "lay_out"])
async def test_a_stop_iteration_fails_its_request_and_does_not_hang(rig, monkeypatch, method):
    async with rig.here() as client:
        with monkeypatch.context() as patch:
            patch.setattr(rig.encoder, method, lambda *_: next(iter(())))
            with refused("internal.failure", "back end raised StopIteration", kind=InternalError):
                await asyncio.wait_for(client.encode(request(recipe(4))), 30)
        await until_nothing_is_held(client)
        await rig.answers(client, recipe(4))
