"""Rows are copied and checked in pieces, so a bad value must be found in any of them."""

import numpy as np
import pytest

from mmhandoff.core import InternalError
from mmhandoff.core.tensor import ROW_DTYPES
from mmhandoff.server.encoder.rows import check_rows, store_rows
from tests.support.refusals import refused

NUM_ROWS, WIDTH, FIRST = 2100, 1024, 7  # over 4 MiB, and no whole number of pieces


@pytest.fixture(params=ROW_DTYPES)
def block(request):
    values = np.random.default_rng(0).standard_normal((NUM_ROWS, WIDTH), np.float32)
    return values.astype(ROW_DTYPES[request.param])


@pytest.mark.parametrize("on_two_cores", [False, True])
def test_a_block_lands_at_its_rows_and_nowhere_else(block, on_two_cores):
    rows = np.zeros((FIRST + NUM_ROWS + 1, WIDTH), block.dtype)
    store_rows(block, rows[FIRST:-1], FIRST, on_two_cores=on_two_cores)
    assert rows[FIRST:-1].tobytes() == block.tobytes()
    assert not rows[:FIRST].any()
    assert not rows[-1].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 1023, 1024, NUM_ROWS - 1])
def test_a_value_that_is_not_finite_is_found_in_any_piece(block, row, value):
    block[row, -1] = value
    rows = np.empty_like(block)
    for work in (lambda: check_rows(block, FIRST), lambda: store_rows(block, rows, FIRST)):
        with refused("rows.not_finite", f"row {FIRST + row} ", kind=InternalError):
            work()
