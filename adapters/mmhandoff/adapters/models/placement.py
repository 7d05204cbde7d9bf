"""Where each item lies in a prompt, and what an engine's caches must call it there."""

from __future__ import annotations

import numpy as np

from mmhandoff.core import shapes
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.handoff import Item, Span
from mmhandoff.core.keys import digest, item_key
from mmhandoff.core.model import PromptFormat
from mmhandoff.core.tensor import Array


def extent(item: Item, prompt_format: PromptFormat) -> Span:
    """An item's pads and what lies between them. A video's outer labels and markers count too."""
    start, stop = item.runs[0].offset, item.runs[-1].stop
    ends = [shapes.frame_of(group, prompt_format) for group in item.groups[:1] + item.groups[-1:]]
    if ends and ends[0] and ends[1]:
        start, stop = ends[0].whole.offset, ends[1].whole.stop
    return Span(start, stop - start)


def positions_through_next(checked: CheckedHandoff) -> Array:
    """The prompt's positions, and then those of the first generated token."""
    length = checked.num_tokens
    following = checked.decode_positions(length, length + 1)
    return np.concatenate([checked.window(0, length).positions, following], axis=-1)


def item_hashes(checked: CheckedHandoff) -> list[bytes]:
    """A hash for each item, which covers its rows and its effect on positions.

    Engines key KV blocks by token ids and hashes alone. The same ids and rows can have other
    positions: a grid with its sides swapped, another retention mask, or another time step. The
    content keys of leased items must be confirmed before a cache is asked for the hashes.
    """
    handoff, positions = checked.handoff, positions_through_next(checked)
    found = []
    for item in handoff.items:
        span = extent(item, handoff.model.format)
        # Relative to the token before the item, so that the hash is the same anywhere in a prompt.
        before = positions[..., span.offset - 1 : span.offset] if span.offset else -1
        own = positions[..., span.offset : span.stop + 1] - before
        description: list[object] = ["placed", handoff.model.facts(), handoff.cache_salt]
        description.append(item_key(item).hex())
        if item.modality in handoff.model.format.uncuttable:  # a token sees the rest of its run
            description.append([run.length for run in item.runs])
        found.append(digest(description, own.tobytes()))
    return found
