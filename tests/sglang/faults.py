"""The two faults that SGLang takes without a word."""

from dataclasses import replace

import numpy as np

from mmhandoff.core import TensorHandle
from mmhandoff.core.positions import with_implied_positions
from tests.support.layouts import edit, with_positions


def long_positions(handoff):
    """Those of a prompt with five more tokens in front, as when timestamps are lost."""
    front = np.tile(np.arange(5), (3, 1))
    return with_positions(handoff, lambda own: np.hstack([front, own + 5]).astype(own.dtype))


def surplus_rows(handoff):
    rows = handoff.items[0].rows.array()
    return edit(handoff, "items.0.rows", TensorHandle.inline(np.vstack([rows[-3:], rows])))


RULES = {long_positions: "mrope.length_mismatch", surplus_rows: "rows.count_mismatch"}


def followed_by(handoff, token_ids):
    return with_implied_positions(replace(handoff, token_ids=(*handoff.token_ids, *token_ids)))
