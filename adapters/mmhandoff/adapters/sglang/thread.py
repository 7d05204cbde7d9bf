"""Runs SGLang on a thread and an event loop of its own.

On the service's loop, SGLang would take over SIGTERM, kill the process when its scheduler fails,
and hold up every call while it copies rows.
"""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

from mmhandoff.adapters.shared.launch import output_to_stderr
from mmhandoff.core.errors import UnavailableError

T = TypeVar("T")


class EngineThread:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Call it on the main thread, since it sets a signal handler."""
        import sglang

        async def start() -> Any:
            return sglang.Engine(**arguments)

        self._loop = asyncio.new_event_loop()
        self._streams: set[Future[None]] = set()
        self._is_dead = False
        # The thread never ends, since Linux would take that for the death of the engine's parent.
        threading.Thread(target=self._loop.run_forever, name="sglang", daemon=True).start()
        signal.signal(signal.SIGQUIT, _give_up)  # which is how SGLang reports a death
        try:
            with _logging_kept(), output_to_stderr():
                self.llm = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        finally:
            signal.signal(signal.SIGQUIT, self._on_death)

    async def stream(
        self, source: Callable[[], AsyncGenerator[T, None]]
    ) -> AsyncGenerator[T, None]:
        """Runs `source` on the engine's loop, and yields its items. Closing this stops it."""
        here = asyncio.get_running_loop()
        arrived: asyncio.Queue[tuple[T] | None] = asyncio.Queue()

        async def forward() -> None:
            async with aclosing(source()) as items:
                async for item in items:
                    here.call_soon_threadsafe(arrived.put_nowait, (item,))

        work = asyncio.run_coroutine_threadsafe(forward(), self._loop)
        work.add_done_callback(lambda _: here.call_soon_threadsafe(arrived.put_nowait, None))
        self._streams.add(work)
        try:
            while not self._is_dead and (entry := await arrived.get()):
                yield entry[0]
            if self._is_dead:
                raise UnavailableError("engine.dead", "SGLang has stopped; see its log")
            work.result()
        finally:
            self._streams.discard(work)
            work.cancel()

    def _on_death(self, *_: object) -> None:
        self._is_dead = True
        self._loop.call_soon_threadsafe(lambda: [work.cancel() for work in list(self._streams)])


def _give_up(*_: object) -> None:
    """Fails the start. SGLang would wait for the failed process, and then blame memory."""
    raise RuntimeError("one of its processes failed; the cause is in the log above")


@contextmanager
def _logging_kept() -> Iterator[None]:
    """SGLang replaces the root logger's handlers."""
    handlers = logging.root.handlers[:]
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers or logging.root.handlers
