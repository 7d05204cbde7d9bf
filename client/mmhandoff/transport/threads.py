"""Threads that touch a slot. The slot must not be freed, and so reused, while one is running."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# These wait on sockets, so the default pool, which is sized by cores, could be starved by them.
_POOL = ThreadPoolExecutor(1024, thread_name_prefix="transport")


async def run_to_end(work: Callable[[], T], interrupt: Callable[[], object] = lambda: None) -> T:
    """Run `work` on a thread. If cancelled, call `interrupt` and still wait for the thread."""
    future = asyncio.get_running_loop().run_in_executor(_POOL, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        interrupt()
        await outlast(future)
        raise


async def finish_or_drop(work: Future[T]) -> T:
    """Await work on another pool. If cancelled, drop it if it is queued, or else wait for it."""
    future = asyncio.wrap_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        work.cancel()
        await outlast(future)
        raise


async def outlast(future: asyncio.Future[Any]) -> None:
    """Wait for `future` to end in any way. A cancellation takes effect only after that."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if not future.cancelled():
        future.exception()
    if cancellation:
        raise cancellation
