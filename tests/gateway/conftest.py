from contextlib import asynccontextmanager

import openai
import pytest

from mmhandoff.server.gateway.service import serve
from mmhandoff.server.gateway.settings import GatewaySettings
from tests.support.fronts import Front


@pytest.fixture
def endpoint():
    """A front, on the test's own loop, for the services of a client from `services.here`."""

    @asynccontextmanager
    async def start(client, **settings):
        defaults = {"listen": "127.0.0.1:0", "model_name": "tiny", "drain_seconds": 0}
        async with (
            serve(GatewaySettings(**defaults | settings), client.addresses) as address,
            openai.AsyncOpenAI(base_url=f"http://{address}/v1", api_key="k", max_retries=0) as own,
        ):
            front = Front(own, "tiny")
            front.address = address
            yield front

    return start
