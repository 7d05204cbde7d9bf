"""The API server's limit on calls to its encoders."""

import asyncio

from mmhandoff.adapters.shared.encoders import Turns


async def test_the_limit_follows_the_number_of_encoders_up_and_down():
    turns, running = Turns(per_encoder=2), set()

    async def call(number, num_encoders):
        async with turns.take(num_encoders):
            running.add(number)
            await asyncio.sleep(0)
            together = len(running)
            running.remove(number)
        return together

    for num_encoders in (1, 4, 2, 1, 3):
        counts = await asyncio.gather(*(call(number, num_encoders) for number in range(20)))
        assert max(counts) == 2 * num_encoders
