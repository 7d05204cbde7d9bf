"""Puts the tower's rows in their slot, and checks their values, at the speed of memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from mmhandoff.core.errors import InternalError
from mmhandoff.core.rules import tensors
from mmhandoff.core.tensor import Array

_PIECE_BYTES = 1 << 21  # small enough to still be in cache when it is checked
_helper = ThreadPoolExecutor(1, thread_name_prefix="copy")


def check_rows(rows: Array, first_row: int) -> None:
    """For rows that the tower wrote in place. `first_row` is their place in the item."""
    for broken in tensors.finite(rows, "the tower's rows", first_row):
        raise InternalError(broken.rule, broken.message)


def store_rows(block: Array, rows: Array, first_row: int, *, on_two_cores: bool = True) -> None:
    """One core cannot copy and check at the speed of memory, so two share a large block."""
    step = max(1, _PIECE_BYTES // rows[0].nbytes)
    starts = iter(range(0, len(block), step))  # each thread takes the next piece when it is free
    bits = f"u{rows.itemsize}"  # numpy copies bfloat16 one element at a time

    def copy() -> None:
        for start in starts:
            piece, row = block[start : start + step], first_row + start
            rows[row : row + len(piece)].view(bits)[:] = piece.view(bits)
            check_rows(piece, row)

    other = _helper.submit(copy) if on_two_cores and len(block) > 2 * step else None
    try:
        copy()
    finally:
        if other and not other.cancel():
            other.result()
