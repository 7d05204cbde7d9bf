"""Rules on positions and the delta."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmhandoff.core.errors import Violation
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.positions import implied_positions
from mmhandoff.core.rules import tensors
from mmhandoff.core.tensor import POSITION_DTYPES, Lease

_FIELD = "mrope.positions"


def shape(handoff: Handoff) -> Iterator[Violation]:
    """Positions are present if the model needs them, and are intact and of the prompt's length."""
    mrope, num_tokens = handoff.mrope, len(handoff.token_ids)
    if handoff.model.position_scheme == "plain":
        if mrope is not None:
            message = "the handoff has mRoPE positions but the model's are plain"
            yield Violation("mrope.unexpected", message, "mrope")
        return
    if mrope is None:
        message = "the model uses mRoPE but the handoff has no positions"
        yield Violation("mrope.missing", message, "mrope")
        return

    positions = mrope.positions
    if len(positions.shape) != 2 or positions.shape[0] != 3:
        message = f"positions have shape {list(positions.shape)} but must be [3, {num_tokens}]"
        yield Violation("mrope.rank_mismatch", message, f"{_FIELD}.shape")
    # Equality, not a bounds check: positions that are too long slice without complaint.
    elif positions.shape[1] != num_tokens:
        yield Violation(
            "mrope.length_mismatch",
            f"positions cover {positions.shape[1]} tokens but the prompt has {num_tokens}; "
            "was the prompt rebuilt after encoding?",
            f"{_FIELD}.shape",
        )
    elif positions.dtype not in POSITION_DTYPES:
        message = f"positions are {positions.dtype!r} but must be {' or '.join(POSITION_DTYPES)}"
        yield Violation("mrope.dtype_unsupported", message, f"{_FIELD}.dtype")
    elif isinstance(positions.source, Lease):
        message = "positions are under a lease, but must be inline to be checked"
        yield Violation("mrope.not_inline", message, _FIELD)
    else:
        yield from tensors.source(positions, _FIELD)
    if mrope.delta is None:
        message = "the delta is absent, so generated tokens would have no positions"
        yield Violation("mrope.delta_missing", message, "mrope.delta")


def values(handoff: Handoff) -> Iterator[Violation]:
    """The positions and the delta are those that the layout implies."""
    if handoff.mrope is None:
        return
    sent = handoff.mrope.positions.array()
    implied, delta = implied_positions(handoff.model.format, handoff.items, sent.shape[1])
    if (wrong := np.flatnonzero((sent != implied).any(axis=0))).size:
        index = wrong[0]
        yield Violation(
            "mrope.position_mismatch",
            f"token {index} has position {sent[:, index].tolist()} but the layout gives it "
            f"{implied[:, index].tolist()}; tokens that differ: {wrong.size}",
            _FIELD,
        )
    if handoff.mrope.delta != delta:
        message = f"the delta is {handoff.mrope.delta} but the layout gives {delta}"
        yield Violation("mrope.delta_mismatch", message, "mrope.delta")
