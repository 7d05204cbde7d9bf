"""A web server for the tests' files."""

import asyncio

from aiohttp import web

from tests.support import services


class MediaHost:
    """Serves the tests' files. A download of /slow/NAME never ends."""

    def __init__(self, folder):
        self.address = services.free_address()
        self.agents = []  # the User-Agent of each download
        self._stalled = asyncio.Queue()
        app = web.Application()
        app.router.add_get("/slow/{name}", self._stall)
        app.router.add_get("/{name}", self._send)
        self._folder, self._runner = folder, web.AppRunner(app, handler_cancellation=True)

    async def stalled(self):
        await asyncio.wait_for(self._stalled.get(), 30)

    def forget_stalls(self):
        self._stalled = asyncio.Queue()

    async def _stall(self, _):
        self._stalled.put_nowait(None)
        await asyncio.Event().wait()

    async def _send(self, request):
        self.agents.append(request.headers["User-Agent"])
        return web.FileResponse(self._folder / request.match_info["name"])

    async def __aenter__(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, *self.address.split(":")).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
