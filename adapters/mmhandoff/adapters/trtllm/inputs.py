"""A checked handoff as the engine's inputs, with no rebuild of the prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from mmhandoff.adapters.models.arrays import borrow
from mmhandoff.adapters.models.placement import item_hashes
from mmhandoff.adapters.trtllm.handles import Exports, Handle
from mmhandoff.adapters.trtllm.models import SPLITS
from mmhandoff.adapters.trtllm.target import has_layout_field
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InternalError, InvalidHandoffError
from mmhandoff.core.keys import digest
from mmhandoff.core.tensor import Array

_ITEM_TYPES = {"image": 0, "video": 1}
_MAX_SALT_BYTES = 256


def layout_fields(checked: CheckedHandoff) -> dict[str, list[int]]:
    """The engine's description of a layout. Its runs hold pads alone, as when it encodes itself."""
    items = checked.handoff.items
    runs = [run for item in items for run in item.runs]
    return {
        "prompt_token_ids": list(map(int, checked.handoff.token_ids)),
        "multimodal_positions": [item.runs[0].offset for item in items],
        "multimodal_lengths": [item.num_pads for item in items],
        "multimodal_embedding_lengths": [item.num_pads for item in items],
        "multimodal_item_run_cu_offsets": [0, *accumulate(len(item.runs) for item in items)],
        "multimodal_run_positions": [run.offset for run in runs],
        "multimodal_run_lengths": [run.length for run in runs],
        "item_types": [_ITEM_TYPES[item.modality] for item in items],
    }


def hash_words(checked: CheckedHandoff) -> list[list[int]]:
    """Eight signed int32 per item, by which the engine finds KV blocks."""
    for index, item in enumerate(checked.handoff.items):
        if item.groups and not item.groups[0].rows.length:
            # It would move the positions of text that comes before the first hashed token.
            at = f"items[{index}]"
            message = f"{at} keeps no row of its first frame group, which TensorRT-LLM cannot key"
            raise InvalidHandoffError("engine.unsupported", message, f"{at}.retention_mask")
    return [np.frombuffer(key, "<i4").tolist() for key in item_hashes(checked)]


def engine_salt(checked: CheckedHandoff) -> str | None:
    salt = checked.handoff.cache_salt
    return digest(salt).hex() if len(salt.encode()) > _MAX_SALT_BYTES else salt or None


def engine_inputs(
    llm: Any, checked: CheckedHandoff, rows: Sequence[Array], exports: Exports, context_only: bool
) -> Any:
    """`PreprocessedInputs`, good for one submission. They hold a copy of `rows`."""
    from tensorrt_llm.inputs.multimodal import MultimodalParams
    from tensorrt_llm.llmapi.llm import PreprocessedInputs

    layout, hashes = layout_fields(checked), hash_words(checked)
    embeddings = [exports.add(borrow(each)) for each in rows]  # which copies to shared memory
    if not embeddings and (context_only or checked.handoff.mrope is None):
        # With context_only, the worker would leak a copy of mRoPE positions for each chunk. Text
        # that is decoded here needs them: in older releases, a missing delta shifts its batch's.
        return PreprocessedInputs(
            prompt_token_ids=layout["prompt_token_ids"], multimodal_params=None
        )
    mrope = export_mrope(checked, exports.add)
    if not embeddings:
        params = MultimodalParams(multimodal_data=_mrope_data(mrope))
    elif has_layout_field() and SPLITS[checked.handoff.model.family].reads_layout_field:
        return _by_layout_field(llm, layout, hashes, embeddings, mrope)
    else:
        params = _by_hand(llm, layout, hashes, embeddings, mrope)
    return PreprocessedInputs(prompt_token_ids=layout["prompt_token_ids"], multimodal_params=params)


def decode_inputs(
    checked: CheckedHandoff, hashes: list[list[int]], mrope: dict[str, Handle]
) -> Any:
    """`PreprocessedInputs` for a decode worker: no rows, but the items' hashes.

    By token ids alone, its KV cache would match any image of the same size.
    """
    from tensorrt_llm.inputs.multimodal import MultimodalParams
    from tensorrt_llm.llmapi.llm import PreprocessedInputs

    layout = layout_fields(checked)
    params = MultimodalParams(
        multimodal_input=_hashed_runs(layout, hashes) if hashes else None,
        multimodal_data=_mrope_data(mrope),
    )
    return PreprocessedInputs(
        prompt_token_ids=layout["prompt_token_ids"],
        multimodal_params=params if hashes or mrope else None,
    )


def hashes_in(inputs: Any) -> list[list[int]]:
    runs = inputs.multimodal_params and inputs.multimodal_params.multimodal_input
    return list(runs.multimodal_hashes) if runs else []


def export_mrope(
    checked: CheckedHandoff, export: Callable[[torch.Tensor], Handle]
) -> dict[str, Handle]:
    """Nothing for plain positions, which the engine counts for itself."""
    if checked.handoff.mrope is None:
        return {}
    length = checked.num_tokens
    positions = torch.from_numpy(checked.window(0, length).positions)[:, None]
    delta = checked.decode_positions(length, length + 1)[:1] - length
    return {
        "mrope_position_ids": export(positions),
        "mrope_position_deltas": export(torch.from_numpy(delta).to(torch.int32)),
    }


def _mrope_data(mrope: dict[str, Handle]) -> dict[str, Any]:
    return {"mrope_config": mrope} if mrope else {}


def _by_layout_field(
    llm: Any,
    layout: dict[str, list[int]],
    hashes: list[list[int]],
    embeddings: list[Handle],
    mrope: dict[str, Handle],
) -> Any:
    """For a release whose processor takes a finished layout in `multimodal_input_layout`."""
    from tensorrt_llm import DisaggregatedParams

    token_ids = layout["prompt_token_ids"]
    params = DisaggregatedParams(
        request_type="context_and_generation",
        multimodal_input_layout=layout,
        multimodal_hashes=hashes,
        multimodal_embedding_handles=embeddings,
        **{f"{name}_handle": handle for name, handle in mrope.items()},
    )
    inputs = llm.preprocess({"prompt_token_ids": list(token_ids)}, disaggregated_params=params)
    if list(inputs.prompt_token_ids) != token_ids:
        raise InternalError(
            "engine.prompt_rebuilt",
            f"TensorRT-LLM was given a layout of {len(token_ids)} tokens, and made another "
            f"prompt of {len(inputs.prompt_token_ids)}",
        )
    return inputs


def _by_hand(
    llm: Any,
    layout: dict[str, list[int]],
    hashes: list[list[int]],
    embeddings: list[Handle],
    mrope: dict[str, Handle],
) -> Any:
    """Builds what the engine's processor would, since that would rebuild the prompt."""
    from tensorrt_llm.inputs.multimodal import MultimodalParams
    from tensorrt_llm.inputs.registry import maybe_compute_mm_embed_cumsum

    data = {
        "multimodal_embedding": embeddings,
        "multimodal_embedding_lengths": layout["multimodal_embedding_lengths"],
        "layout_metadata": {"item_types": layout["item_types"]},
        **_mrope_data(mrope),
    }
    # Chunked prefill and KV reuse find their rows by this running count of pads.
    token_ids = layout["prompt_token_ids"]
    maybe_compute_mm_embed_cumsum(token_ids, {"multimodal_data": data}, llm.input_processor)
    return MultimodalParams(multimodal_input=_hashed_runs(layout, hashes), multimodal_data=data)


def _hashed_runs(layout: dict[str, list[int]], hashes: list[list[int]]) -> Any:
    from tensorrt_llm.inputs.multimodal import MultimodalInput

    others = ("prompt_token_ids", "multimodal_embedding_lengths", "item_types")
    runs = {name: each for name, each in layout.items() if name not in others}
    return MultimodalInput(multimodal_hashes=hashes, **runs)
