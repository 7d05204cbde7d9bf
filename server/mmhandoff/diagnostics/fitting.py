"""Rewrites a conformance case for a service's model and limits, so that it breaks the same rules.

`old` is the model that the case was written for, and `new` is the service's. Whatever agrees with
`old` is made to agree with `new`, and whatever differs still does. `suits` says if that can work.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from itertools import accumulate, count
from operator import add
from typing import TypeVar

import msgpack
import numpy as np

from mmhandoff.conformance.cases import Skipped
from mmhandoff.core import (
    Handoff,
    InlineBytes,
    Item,
    ModelIdentity,
    PromptFormat,
    Span,
    TensorHandle,
    shapes,
)
from mmhandoff.core.positions import with_implied_positions
from mmhandoff.core.tensor import ROW_DTYPES, checksum

F = TypeVar("F", ModelIdentity, PromptFormat)

_MAX_BYTES = 64 << 20  # of a message that is sent only to be refused
_BYTES_PER_TOKEN = 15  # an id and three positions
_BYTES_PER_ITEM = 200


def suits(handoff: Handoff, old: ModelIdentity, new: ModelIdentity) -> bool:
    """Whether `new` writes the media of this handoff as `old` does."""
    ours, theirs = old.format, new.format
    named = {item.modality for item in handoff.items}
    held = {each for each, pad in ours.pad_ids.items() if each in named or pad in handoff.token_ids}

    def has_high_pad(prompt_format: PromptFormat) -> bool:
        return max(prompt_format.pad_ids.values()) >= prompt_format.vocab_size

    return (
        old.position_scheme == new.position_scheme
        and ours.timestamps_in_prompt == theirs.timestamps_in_prompt
        and held <= theirs.pad_ids.keys()
        and (named - held).isdisjoint(theirs.pad_ids)
        and has_high_pad(ours) <= has_high_pad(theirs)
        and ("video" not in held or ours.frame_label == theirs.frame_label)
        and held.intersection(ours.uncuttable) <= set(theirs.uncuttable)
        and (ours.image_pad_id != ours.video_pad_id or theirs.image_pad_id == theirs.video_pad_id)
    )


def fit(handoff: Handoff, old: ModelIdentity, new: ModelIdentity, seed: int = 0) -> Handoff:
    """`seed` chooses the values of the rows."""
    respell = _speller(old.format, new.format)
    spelt = [respell(token) for token in handoff.token_ids]
    # A marker may become several tokens, which moves all that follows it.
    added = [0, *accumulate(len(tokens) - 1 for tokens in spelt)]

    def index(before: int) -> int:
        return before + added[min(before, len(spelt))]

    def side(patches: int) -> int:
        cells, spare = divmod(patches, old.format.spatial_merge_size)
        return cells * new.format.spatial_merge_size + spare

    random = np.random.default_rng(seed)
    items = tuple(
        replace(
            _moved(item, index),
            grid=replace(item.grid, h=side(item.grid.h), w=side(item.grid.w)),
            rows=_rows(item.rows, old, new, random),
        )
        for item in handoff.items
    )
    prompt_format = _adopt(handoff.model.format, old.format, new.format)
    mrope = handoff.mrope
    fitted = replace(
        handoff,
        model=replace(_adopt(handoff.model, old, new), format=prompt_format),
        token_ids=tuple(token for tokens in spelt for token in tokens),
        items=items,
        mrope=mrope and replace(mrope, positions=_positions(mrope.positions, index)),
    )
    # The new model may call for more features. One that the case leaves out on purpose stays out.
    named = handoff.version.required_features
    known = (*named, *shapes.features_used(handoff))
    more = tuple(name for name in shapes.features_used(fitted) if name not in known)
    return replace(fitted, version=replace(handoff.version, required_features=named + more))


def after_text(handoff: Handoff, length: int) -> Handoff:
    """The same valid prompt, with its first token, which is text, `length` more times in front."""
    ids = handoff.token_ids[:1] * length + handoff.token_ids
    items = tuple(_moved(item, partial(add, length)) for item in handoff.items)
    return with_implied_positions(replace(handoff, token_ids=ids, items=items))


def _moved(item: Item, index: Callable[[int], int]) -> Item:
    """The item with every prompt index that it holds passed through `index`."""

    def span(tokens: Span) -> Span:
        start = index(tokens.offset)
        return replace(tokens, offset=start, length=index(tokens.stop) - start)

    return replace(
        item,
        runs=tuple(map(span, item.runs)),
        special_token_offsets=tuple(map(index, item.special_token_offsets)),
        groups=tuple(
            replace(group, timestamp_tokens=group.timestamp_tokens and span(group.timestamp_tokens))
            for group in item.groups
        ),
    )


def _adopt(declared: F, old: F, new: F) -> F:
    """`declared`, with the value of `new` in each field where it has the value of `old`."""
    names = (each.name for each in fields(declared) if each.name != "_unknown")
    agreeing = (name for name in names if getattr(declared, name) == getattr(old, name))
    return replace(declared, **{name: getattr(new, name) for name in agreeing})


def _speller(old: PromptFormat, new: PromptFormat) -> Callable[[int], tuple[int, ...]]:
    known: dict[int, tuple[int, ...]] = {
        old.pad_ids[modality]: (pad,)
        for modality, pad in new.pad_ids.items()
        if modality in old.pad_ids
    }
    if shapes.label_side(old) and shapes.label_side(new):
        [start], [end] = old.group_start_ids, old.group_end_ids
        known |= {start: new.group_start_ids, end: new.group_end_ids}
    taken = {*new.pad_ids.values(), *new.group_start_ids, *new.group_end_ids}
    text = [token for token in range(min(new.vocab_size, 256)) if token not in taken]
    outside = next(token for token in count(new.vocab_size) if token not in taken)

    def respell(token: int) -> tuple[int, ...]:
        return known.get(token) or (text[token % len(text)] if token < old.vocab_size else outside,)

    return respell


def _positions(handle: TensorHandle, index: Callable[[int], int]) -> TensorHandle:
    """Each token that is added is text, so it takes one position and moves the rest by one."""
    if not isinstance(handle.source, InlineBytes):
        return replace(handle, shape=(*handle.shape[:-1], index(handle.shape[-1])))
    positions = handle.array()
    counts = np.diff([index(before) for before in range(positions.shape[-1] + 1)])
    origin = np.repeat(np.arange(len(counts)), counts)
    shifted = positions[..., origin] + np.arange(len(origin)) - origin
    return TensorHandle.inline(shifted.astype(positions.dtype))


def _rows(
    handle: TensorHandle, old: ModelIdentity, new: ModelIdentity, random: np.random.Generator
) -> TensorHandle:
    dtype = new.dtype
    if handle.dtype != old.dtype:
        dtype = next(name for name in ROW_DTYPES if name != new.dtype)
    shape = (handle.shape[0], handle.shape[1] - old.row_width + new.row_width)
    fitted, held = replace(handle, dtype=dtype, shape=shape), handle.source
    if not isinstance(held, InlineBytes):
        return fitted

    rows = random.normal(0, 0.25, shape).astype(np.float32)
    missing_bytes = handle.num_bytes - len(held.data)
    if not missing_bytes:
        values = handle.array().astype(np.float32)
        for row, column in np.argwhere(~np.isfinite(values)):
            rows[row, -1] = values[row, column]
    data = rows.astype(ROW_DTYPES[dtype]).tobytes()[: fitted.num_bytes - missing_bytes]
    damage = held.checksum ^ checksum(held.data)
    return replace(fitted, source=replace(held, data=data, checksum=checksum(data) ^ damage))


def past_limit(handoff: Handoff, name: str, limits: Mapping[str, int]) -> Handoff:
    """A valid handoff, grown until it is just past one of a service's own limits."""
    if name not in limits:
        raise Skipped(f"the service declares no {name}")
    limit = limits[name]
    if name == "max_tensor_bytes":
        if max(item.rows.num_bytes for item in handoff.items) <= limit:
            raise Skipped(f"{name} is {limit}, which this case's rows are within")
        return handoff
    if name == "max_extension_depth":
        _require_small(limit, name)
        return replace(handoff, extensions={"x": b"\x91" * (limit + 1) + b"\xc0"})
    if name == "max_extension_bytes":
        _require_small(limit, name)
        return replace(handoff, extensions={"x": msgpack.packb(bytes(limit))})

    each = {
        "max_prompt_tokens": len(handoff.token_ids),
        "max_items": len(handoff.items),
        "max_runs": sum(len(item.runs) for item in handoff.items),
    }
    copies = limit // each.pop(name) + 1
    for other, number in each.items():
        if other in limits and number * copies > limits[other]:
            raise Skipped(f"{other} would be passed before {name}")
    rows = sum(item.rows.num_bytes + _BYTES_PER_ITEM for item in handoff.items)
    _require_small(copies * (rows + _BYTES_PER_TOKEN * len(handoff.token_ids)), name)
    return _repeated(handoff, copies)


def _require_small(num_bytes: int, name: str) -> None:
    if num_bytes > _MAX_BYTES:
        raise Skipped(f"passing {name} would take a message of over {_MAX_BYTES >> 20} MiB")


def _repeated(handoff: Handoff, copies: int) -> Handoff:
    ids = handoff.token_ids * copies
    starts = range(0, len(ids), len(handoff.token_ids))
    items = tuple(_moved(item, partial(add, start)) for start in starts for item in handoff.items)
    return with_implied_positions(replace(handoff, token_ids=ids, items=items))
