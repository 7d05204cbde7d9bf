"""A user's program, for the SDK of any release.

It sends each request at least once, and goes on until its input is closed. It prints where
its SDK is, and then a line of JSON for each answer or error.
"""

import asyncio
import itertools
import json
import sys

from mmhandoff import client, core

name, addresses, requests = sys.argv[1], *map(json.loads, sys.argv[2:])
numbers = itertools.count()


async def keep_asking(own, closed):
    while (number := next(numbers)) < len(requests) or not closed.done():
        which = number % len(requests)
        # A new salt defeats the caches, so each request uses the tower and a fetch.
        request = requests[which] | {"cache_salt": f"{name}-{number}"}
        try:
            answer = await own.chat(request, request_id=f"{name}-{number}").result()
            outcome = {"token_ids": answer.token_ids, "logprobs": answer.logprobs}
        except core.MMHandoffError as error:
            outcome = {"error": str(error)}
        print(json.dumps({"request": which} | outcome), flush=True)
        await asyncio.wait([closed], timeout=0.3)  # leaves time for a service to start


async def main():
    print(client.__file__, flush=True)
    closed = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    async with client.AsyncClient(**addresses) as own:
        await asyncio.gather(keep_asking(own, closed), keep_asking(own, closed))


asyncio.run(main())
