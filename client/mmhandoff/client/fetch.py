"""A handoff's leased rows, brought inline."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import grpc

from mmhandoff.core.checked import check
from mmhandoff.core.errors import LimitExceededError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import NO_LIMITS
from mmhandoff.core.tensor import Array, InlineBytes, bytes_of, checksum
from mmhandoff.rpc.offload import off_loop, weight_of
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.grpc_stream import GrpcReceiver
from mmhandoff.transport.intake import Intake
from mmhandoff.transport.reader import RowReader

_COPY_BYTES = 1 << 20


async def with_rows_inline(
    handoff: Handoff, channel: grpc.aio.Channel, token: str | None, timeout: float | None
) -> Handoff:
    checked = await off_loop(weight_of(handoff), partial(check, handoff, limits=NO_LIMITS))
    sizes = [item.rows.num_bytes for item in handoff.items]
    # This call's own memory, so a copy that outlasts a cancellation disturbs nobody.
    intake = Intake(lambda _: channel, [GrpcReceiver()], _room_for(sizes), token)
    async with RowReader(checked, intake, timeout) as reader:
        rows = await reader.read(checked.window(0, checked.num_tokens))
        return await off_loop(sum(sizes), _inlined, handoff, rows)


def _room_for(sizes: Sequence[int]) -> Arena:
    """No page is touched until the leases have confirmed these sizes."""
    try:
        return Arena(Arena.size_for(sizes))
    except (OSError, OverflowError):
        message = f"the handoff's rows take {sum(sizes)} bytes, which this process cannot hold"
        raise LimitExceededError("limit.held_bytes", message, "items") from None


def _inlined(handoff: Handoff, rows: Sequence[Array]) -> Handoff:
    items = [
        replace(item, rows=replace(item.rows, source=_copied(array)))
        for item, array in zip(handoff.items, rows, strict=True)
    ]
    return replace(handoff, items=tuple(items))


def _copied(array: Array) -> InlineBytes:
    """Copied in steps: one large copy would hold the GIL, and so stall the event loop."""
    source, copy = bytes_of(array), io.BytesIO()
    for start in range(0, len(source), _COPY_BYTES):
        copy.write(source[start : start + _COPY_BYTES])
    data = copy.getvalue()  # the buffer itself, not another copy
    return InlineBytes(data, checksum(data))
