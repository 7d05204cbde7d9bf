"""Keeps large work off the event loop, and small work on it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from mmhandoff.core.handoff import Handoff
from mmhandoff.core.tensor import InlineBytes
from mmhandoff.v1 import handoff_pb2

_T = TypeVar("_T")

LARGE = 128 << 10  # bytes; below this, going to a thread and back costs more than the work

_TOKEN_WEIGHT = 32
_PART_WEIGHT = 1024  # of an item, a run, a frame group or an extension: each is walked in Python


async def off_loop(num_bytes: int, function: Callable[..., _T], *args: object) -> _T:
    """Call `function(*args)`: on the loop if `num_bytes` of work is small, and else on a thread.

    Cancelling the caller does not stop the thread.
    """
    if num_bytes < LARGE:
        return function(*args)
    return await asyncio.to_thread(function, *args)


def weight_of(handoff: Handoff | handoff_pb2.Handoff) -> int:
    """The work of converting or checking a handoff, in bytes. For a message, add its size."""
    weight = _TOKEN_WEIGHT * len(handoff.token_ids) + _PART_WEIGHT * len(handoff.extensions)
    for item in handoff.items:
        if weight >= LARGE:
            break
        weight += _PART_WEIGHT * (1 + len(item.runs) + len(item.groups))
    if isinstance(handoff, Handoff) and weight < LARGE:
        sources = (item.rows.source for item in handoff.items)
        weight += sum(len(each.data) for each in sources if isinstance(each, InlineBytes))
        weight += sum(map(len, handoff.extensions.values()))
    return weight
