"""Rules on a tensor's bytes, wherever they come from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmhandoff.core.errors import Violation
from mmhandoff.core.tensor import ROW_DTYPES, Array, InlineBytes, TensorHandle, checksum

# A float is infinite or NaN when all the bits of its exponent are set. Read as signed integers, the
# largest is the largest positive float; read as unsigned, it is the largest negative one.
_INFINITIES: dict[np.dtype[Any], tuple[np.integer[Any], ...]] = {
    ROW_DTYPES["float32"]: (np.int32(0x7F800000), np.uint32(0xFF800000)),
    ROW_DTYPES["float16"]: (np.int16(0x7C00), np.uint16(0xFC00)),
    ROW_DTYPES["bfloat16"]: (np.int16(0x7F80), np.uint16(0xFF80)),
}
_PIECE_BYTES = 1 << 21  # stays in cache from one pass over it to the next


def source(handle: TensorHandle, field: str) -> Iterator[Violation]:
    """Checks the inline bytes or the lease of a handle whose dtype and shape have passed."""
    held = handle.source
    if not isinstance(held, InlineBytes):
        if held is None or not held.id or not held.address:
            message = f"{field} has neither inline bytes nor a lease with an id and an address"
            yield Violation("tensor.no_source", message, field)
    elif len(held.data) != handle.num_bytes:
        yield Violation(
            "tensor.size_mismatch",
            f"{field} holds {len(held.data)} bytes but {handle.dtype} {list(handle.shape)} "
            f"takes {handle.num_bytes}",
            field,
        )
    elif (found := checksum(held.data)) != held.checksum:
        yield Violation(
            "tensor.checksum_mismatch",
            f"the bytes of {field} have checksum {found:016x} but were sent with "
            f"{held.checksum:016x}",
            field,
        )
    elif handle.dtype in ROW_DTYPES:
        yield from finite(handle.array(), field)


def finite(rows: Array, field: str, first_row: int = 0) -> Iterator[Violation]:
    # Two maxima need no temporary, and isfinite is slow on half floats.
    step = max(1, _PIECE_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        for infinity in _INFINITIES[rows.dtype]:
            if np.maximum.reduce(piece.view(infinity.dtype), None) >= infinity:
                row = first_row + start + int(np.argmin(np.isfinite(piece).all(axis=1)))
                message = f"row {row} of {field} holds NaN or infinity"
                yield Violation("rows.not_finite", message, field)
                return
