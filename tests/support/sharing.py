"""Several encoders in this process, and items whose home is a chosen one of them."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from itertools import count

from mmhandoff.adapters.interface import Backend
from mmhandoff.client import AsyncClient
from mmhandoff.client.request import read_chat
from mmhandoff.client.upload import name_of, ranked
from mmhandoff.core import Limits
from tests.support import pieces
from tests.support.services import (
    encoder_here,
    free_address,
    prefill_here,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

CELLS = 256  # of a step, which is then a whole batch


def home_of(part, addresses):
    [wire] = read_chat(request(part)).chat.messages[0].parts
    return ranked(name_of(wire), addresses)[0]


def at_home(home, addresses, steps=1, cells=CELLS, first_seed=100, **more):
    """Recipes whose home is there, without end."""
    parts = (recipe(cells, steps, seed, **more) for seed in count(first_seed))
    return (part for part in parts if home_of(part, addresses) == home)


@asynccontextmanager
async def fleet(rig, *settings, kind=pieces.Encoder, prefill=(), **options):
    """A client of an encoder for each of `settings`. Afterwards none may hold anything."""
    async with AsyncExitStack() as stack:
        backends, pages = {}, {}
        for own in settings:
            backend, page = (
                kind(Backend(name="", folder=rig.folder, limits=Limits())),
                free_address(),
            )
            own = {"shm_dir": rig.folder, "metrics_listen": page} | own
            backend.model = replace(backend.model, **own.pop("model", {}))
            address = await stack.enter_async_context(encoder_here(backend, **own))
            backends[address], pages[address] = backend, page
        serving = prefill_here(rig.engine, shm_dir=rig.folder, **dict(prefill))
        address = await stack.enter_async_context(serving)
        async with AsyncClient(encoder=list(backends), prefill=address, **options) as client:
            client.backends, client.pages, client.prefill = backends, pages, address
            yield client
        for address in backends:
            async with AsyncClient(encoder=address, **options) as one:
                await until_nothing_is_held(one)
