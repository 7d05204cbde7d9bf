"""The `n` answers of one request, as one stream."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from mmhandoff.transport.threads import outlast
from mmhandoff.v1.prefill_pb2 import GenerateResponse

Answer = AsyncGenerator[GenerateResponse, None]  # of at least one message


async def interleave(answers: Sequence[Answer], shares_prefix: bool) -> Answer:
    """Nothing is sent until every answer has begun, since the caller then releases the leases.

    The first begins alone, to fill the prefix cache. Without such a cache each begins alone, or
    they would compete for the memory to receive the same rows. The first failure ends them all.
    """
    arrivals: asyncio.Queue[GenerateResponse | asyncio.Task[None]] = asyncio.Queue()
    tasks: list[asyncio.Task[None]] = []

    async def run(answer: Answer) -> None:
        async with aclosing(answer):
            async for response in answer:
                arrivals.put_nowait(response)
                await arrivals.join()  # so that none runs ahead of the caller

    async def take() -> GenerateResponse | None:
        """None when an answer has ended."""
        arrival = await arrivals.get()
        return arrival.result() if isinstance(arrival, asyncio.Task) else arrival

    try:
        firsts = []
        for wave in [answers[:1], answers[1:]] if shares_prefix else [[each] for each in answers]:
            for answer in wave:
                tasks.append(asyncio.create_task(run(answer)))
                tasks[-1].add_done_callback(arrivals.put_nowait)
            firsts += [await take() for _ in wave]
        num_running = len(tasks)
        while num_running:
            if (response := firsts.pop(0) if firsts else await take()) is None:
                num_running -= 1
            else:
                yield response
            arrivals.task_done()
    finally:
        for task in tasks:
            task.cancel()
        await outlast(asyncio.gather(*tasks, return_exceptions=True))
