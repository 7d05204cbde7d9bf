"""Keeps large work off the event loop, and small work on it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

__all__ = ["off_loop"]

_T = TypeVar("_T")

# Below this, going to a thread and back costs more than the work.
_INLINE_BYTES = 128 << 10


async def off_loop(num_bytes: int, function: Callable[..., _T], *args: object) -> _T:
    """`function(*args)`, which goes through about `num_bytes`: here if few, else on a thread.

    Cancelling the caller does not stop the thread.
    """
    if num_bytes < _INLINE_BYTES:
        return function(*args)
    return await asyncio.to_thread(function, *args)
