"""What some encoders have counted, from their metrics pages."""

import asyncio

from tests.support.services import eventually, scrape, until_metric


def _value(scraped, name):
    """Labels that `name` leaves out are summed over."""
    return sum(n for key, n in scraped.items() if f"{key}:".startswith(f"mmhandoff_{name}:"))


class Meters:
    """Its coroutines read on a thread, since the encoders may be on this loop."""

    def __init__(self, pages):
        self.pages, self._earlier = pages, [{} for _ in pages]

    def metric(self, name):
        """Their sum as it stands, whatever was reset."""
        return sum(_value(scraped, name) for scraped in self._read())

    async def reset(self):
        self._earlier = await asyncio.to_thread(self._read)

    async def each(self, name):
        """Since the last reset."""
        pairs = zip(await asyncio.to_thread(self._read), self._earlier, strict=True)
        return [_value(now, name) - _value(earlier, name) for now, earlier in pairs]

    async def total(self, name):
        return sum(await self.each(name))

    async def until(self, name, condition, seconds=30):
        async def holds():
            return condition(await asyncio.to_thread(self.metric, name))

        await eventually(holds, seconds)

    async def until_idle(self):
        for name in ("queue_depth:requests", "leases", "held_bytes"):
            for page in self.pages:
                await until_metric(page, name, lambda value: value == 0)

    def _read(self):
        return [scrape(page) for page in self.pages]
