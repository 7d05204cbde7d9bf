"""Puts the tower's rows in their slot, and checks their values, at the speed of memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from mmhandoff.core.errors import InternalError
from mmhandoff.core.rules import tensors
from mmhandoff.core.tensor import Array

# A piece is still in its core's cache when it is checked. Two threads do better with larger ones,
# since they then meet less often at the interpreter's lock.
_PIECE_BYTES, _SHARED_PIECE_BYTES = 1 << 19, 1 << 21
_helper = ThreadPoolExecutor(1, thread_name_prefix="copy")


def check_rows(rows: Array, first_row: int) -> None:
    """For rows that the tower wrote in place. `first_row` is their place in the item."""
    for broken in tensors.finite(rows, "the tower's rows", first_row):
        raise InternalError(broken.rule, broken.message)


def store_rows(block: Array, rows: Array, first_row: int, *, on_two_cores: bool = True) -> None:
    """One core cannot copy and check at the speed of memory, so two share a large block.

    `rows` is the block's own place, which begins at the item's `first_row`.
    """
    is_shared = on_two_cores and block.nbytes > 2 * _SHARED_PIECE_BYTES
    step = max(1, (_SHARED_PIECE_BYTES if is_shared else _PIECE_BYTES) // rows[0].nbytes)
    starts = iter(range(0, len(block), step))  # each thread takes the next piece when it is free
    bits = f"u{rows.itemsize}"  # numpy copies bfloat16 one element at a time
    source, target = block.view(bits), rows.view(bits)

    def copy() -> None:
        for start in starts:
            piece = slice(start, start + step)
            target[piece] = source[piece]
            check_rows(block[piece], first_row + start)

    other = _helper.submit(copy) if is_shared else None
    try:
        copy()
    finally:
        if other and not other.cancel():
            other.result()
