"""Turns a checked handoff into an already rendered input, which bypasses vLLM's processor.

vLLM checks next to nothing in such an input, and a tensor of the wrong shape kills the engine for
every request. So the engine's own limits, which the handoff's rules cannot know, are enforced here.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.models.placement import extent, item_hashes, positions_through_next
from mmhandoff.adapters.vllm.plugin import ORDER, POSITIONS, ROWS
from mmhandoff.adapters.vllm.stretches import STRETCH_ROWS, Stretch
from mmhandoff.adapters.vllm.target import Target
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InvalidHandoffError, LimitExceededError
from mmhandoff.core.handoff import Handoff, Item
from mmhandoff.core.tensor import Array, Lease


def engine_input(
    checked: CheckedHandoff,
    target: Target,
    rows: Sequence[Array] | None,
    max_tokens: int | None = None,
    order: Mapping[str, Any] | None = None,
) -> Any:
    """The prompt to give vLLM.

    `rows` has each item's tensor, and is copied. If it is None, the connector fetches the leased
    rows. `order` tells the connector what to fetch, and travels in a field of the first input. With
    no `max_tokens`, the answer may run to the end of the context.
    """
    _require_fit(checked, target)
    handoff = checked.handoff
    token_ids, salt = _ids_in_vocabulary(handoff), handoff.cache_salt or None
    if not handoff.items:
        return tokens_input(token_ids, cache_salt=salt)

    features = _features(checked, target, rows)
    positions = positions_through_next(checked)
    if handoff.mrope:
        target.rotary_table.require_room(positions, max_tokens)
    if target.stock_model is not None:
        _require_same_positions(target.stock_model, token_ids, features, positions)
    elif handoff.mrope:
        features[0].data[POSITIONS] = _metadata(torch.from_numpy(positions))
    if order is not None:
        text = bytearray(json.dumps(order).encode())
        features[0].data[ORDER] = _metadata(torch.frombuffer(text, dtype=torch.uint8))

    def by_modality(name: str) -> dict[str, list[Any]]:
        grouped = defaultdict(list)
        for feature in features:
            grouped[feature.modality].append(getattr(feature, name))
        return dict(grouped)

    items, hashes = MultiModalKwargsItems(by_modality("data")), by_modality("identifier")
    rendered = mm_input(token_ids, items, hashes, by_modality("mm_position"), cache_salt=salt)
    rendered["skip_mm_cache"] = True  # it mirrors the processor's cache, which never saw these
    if rows is None:
        rendered["mm_metadata_only"] = {
            modality: {index for index, name in enumerate(names) if Stretch.named(name)}
            for modality, names in hashes.items()
        }
    return rendered


def _ids_in_vocabulary(handoff: Handoff) -> list[int]:
    """Replaces a pad id that is outside the vocabulary, as Kimi's video pad is.

    vLLM looks up every id of the prompt, for embeddings and for penalties.
    """
    size, pads = handoff.model.format.vocab_size, handoff.model.format.pad_ids.values()
    if max(pads) < size:
        return list(handoff.token_ids)
    stand_in = min(pads) if min(pads) < size else 0
    return [token if token < size else stand_in for token in handoff.token_ids]


def _require_fit(checked: CheckedHandoff, target: Target) -> None:
    if checked.num_tokens >= target.context_tokens:
        raise LimitExceededError(
            "limit.prompt_tokens",
            f"the prompt has {checked.num_tokens} tokens, which leaves no room for an answer in "
            f"vLLM's max_model_len of {target.context_tokens}",
            "token_ids",
        )
    for index, item in enumerate(checked.handoff.items):
        if item.retention_mask is not None and target.stock_model is not None:
            raise InvalidHandoffError(
                "engine.plugin_needed",
                f"items[{index}] is pruned, and vLLM takes pruned rows only through the model "
                "plug-in",
                f"items[{index}].retention_mask",
            )


def _features(checked: CheckedHandoff, target: Target, rows: Sequence[Array] | None) -> list[Any]:
    """vLLM's multimodal inputs, in prompt order."""
    features, items = [], checked.handoff.items
    for index, (item, key) in enumerate(zip(items, item_hashes(checked), strict=True)):
        is_fetched = rows is None and isinstance(item.rows.source, Lease)
        for place, own in _inputs(checked, item, target, is_fetched):
            _require_schedulable(index, item, place, len(own), target)
            fields = {} if target.stock_model is None else _grid(item)
            if is_fetched:
                identifier = Stretch(key.hex(), own).identifier
            else:
                tensor = item.rows.array() if rows is None else rows[index]
                fields |= _rows(item, tensor[own.start : own.stop], target)
                identifier = key.hex() + (f":{own.start}" if own.start else "")
            features.append(
                MultiModalFeatureSpec(
                    data=MultiModalKwargsItem(fields),
                    modality=item.modality,
                    identifier=identifier,
                    mm_position=place,
                )
            )
    return features


def _inputs(
    checked: CheckedHandoff, item: Item, target: Target, is_fetched: bool
) -> Iterator[tuple[Any, range]]:
    """Splits an item into inputs: each one's place in the prompt, and its range of the rows."""
    if item.modality in target.model.format.uncuttable:
        for run, stop in zip(item.runs, accumulate(run.length for run in item.runs), strict=True):
            yield PlaceholderRange(run.offset, run.length), range(stop - run.length, stop)
        return
    # A stock model derives positions from an input's grid, so it needs whole items.
    step = STRETCH_ROWS if is_fetched and target.stock_model is None else item.num_pads
    span = extent(item, target.model.format)
    is_pad = checked.window(span.offset, span.stop).media_mask
    cuts = [0, *np.flatnonzero(is_pad)[step::step].tolist(), span.length]
    for number, (start, stop) in enumerate(pairwise(cuts)):
        mask = is_pad[start:stop]
        is_embed = None if mask.all() else torch.from_numpy(mask.copy())
        own = range(item.num_pads)[number * step : (number + 1) * step]
        yield PlaceholderRange(span.offset + start, stop - start, is_embed), own


def _require_schedulable(index: int, item: Item, place: Any, num_rows: int, target: Target) -> None:
    """Refuses an input that vLLM would never schedule, or would attend to with the wrong mask."""
    is_uncuttable = item.modality in target.model.format.uncuttable
    if num_rows > target.max_item_rows:
        problem = (
            f"has {item.num_pads} rows but vLLM takes {target.max_item_rows} at once; raise "
            "max_num_batched_tokens, and encoder_cache_size if it is set"
        )
    elif place.length > (target.max_input_tokens or place.length):
        problem = (
            f"needs {place.length} tokens in one step, but vLLM may give it only "
            f"{target.max_input_tokens}; raise max_num_batched_tokens, and --chunk-tokens or "
            "long_prefill_token_threshold if it is set"
        )
    elif is_uncuttable and num_rows > (target.sliding_window or num_rows):
        problem = (
            f"has a run of {num_rows} rows, but vLLM attends both ways only inside its sliding "
            f"window of {target.sliding_window}; ask the encoder for fewer rows"
        )
    else:
        return
    raise LimitExceededError("limit.item_rows", f"items[{index}] {problem}", f"items[{index}].rows")


def _rows(item: Item, rows: Array, target: Target) -> dict[str, Any]:
    tensor = to_torch(rows.copy())
    if target.stock_model is None:
        return {ROWS: MultiModalFieldElem(tensor, MultiModalBatchedField())}
    flat = MultiModalFlatField(slices=[slice(0, len(tensor))])
    return {f"{item.modality}_embeds": MultiModalFieldElem(tensor, flat)}


def _grid(item: Item) -> dict[str, Any]:
    """What a stock model derives positions from."""
    grid = torch.tensor([item.grid.t, item.grid.h, item.grid.w])
    fields = {f"{item.modality}_grid_thw": _metadata(grid)}
    if item.seconds_per_step is not None:
        seconds = torch.tensor(item.seconds_per_step, dtype=torch.float64)
        fields["second_per_grid_ts"] = _metadata(seconds)
    return fields


def _metadata(tensor: torch.Tensor) -> Any:
    """A field that reaches the worker even if the prefix cache covers its item.

    Such a field belongs to one request, so it must skip vLLM's multimodal cache. The input's own
    `skip_mm_cache` is not enough: beam search rebuilds the input without it, and vLLM would then
    reuse the fields of an earlier request for the same item.
    """
    return MultiModalFieldElem(tensor, MultiModalBatchedField(keep_on_cpu=True), skip_mm_cache=True)


def _require_same_positions(
    model: Any, token_ids: list[int], features: list[Any], ours: Array
) -> None:
    """Derives positions as a stock model's worker will, and compares them with the handoff's.

    The comparison includes the first generated token, so that it covers the delta too.
    """
    try:
        derived, delta = model.get_mrope_input_positions(token_ids, features)
    except Exception as error:  # in the worker, it would have ended the engine
        message = f"vLLM cannot derive this prompt's positions: {error!r:.200}"
        raise InvalidHandoffError("engine.positions_differ", message, "mrope") from None
    theirs = np.concatenate([derived.numpy(), np.full((3, 1), len(token_ids) + delta)], axis=1)
    if theirs.shape != ours.shape:
        found = f"{theirs.shape[1] - 1} positions for {len(token_ids)} tokens"
    elif (wrong := np.flatnonzero((theirs != ours).any(axis=0))).size:
        index = wrong[0]
        found = f"{theirs[:, index].tolist()} for token {index}, not {ours[:, index].tolist()}"
    else:
        return
    message = f"vLLM derives {found}; the model plug-in takes the handoff's positions instead"
    raise InvalidHandoffError("engine.positions_differ", message, "mrope.positions")
