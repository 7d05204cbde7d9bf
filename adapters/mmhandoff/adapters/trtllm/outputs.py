"""From what a `MultimodalEncoder` gives to a checked handoff."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mmhandoff.adapters.interface import Expansion
from mmhandoff.adapters.models.arrays import dtype_name, to_numpy
from mmhandoff.adapters.models.checkpoint import Checkpoint, first_line
from mmhandoff.adapters.models.layout import Indices, items_of
from mmhandoff.adapters.models.prompt import Prompt
from mmhandoff.adapters.trtllm import handles, models, timing
from mmhandoff.adapters.trtllm.target import (
    checkpoint_of,
    require_context,
    require_own_process,
    typed_errors,
)
from mmhandoff.core.checked import check
from mmhandoff.core.errors import (
    InternalError,
    InvalidHandoffError,
    InvalidRequestError,
    LimitExceededError,
)
from mmhandoff.core.handoff import Grid, Handoff, Mrope
from mmhandoff.core.keys import digest
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import PromptFormat
from mmhandoff.core.positions import with_implied_positions
from mmhandoff.core.tensor import Array, Lease, TensorHandle

_DATA = "multimodal_data"
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


@dataclass(frozen=True)
class Processed:
    """The output of the engine's processor. It has no handles yet, so it may be dropped unused."""

    inputs: Any  # the engine's PreprocessedInputs
    expansions: list[Expansion]  # with no text

    @property
    def pixels(self) -> torch.Tensor:
        """Valid only before `run`, which replaces the tensor with a handle."""
        modality, data = self.expansions[0].modality, self.inputs.multimodal_params.multimodal_data
        pixels: torch.Tensor = data[modality][_PIXELS[modality]]
        return pixels


@dataclass(frozen=True, kw_only=True)
class Encoded:
    token_ids: Sequence[int]
    rows: Sequence[torch.Tensor]  # in the engine's own memory
    positions: Array  # [3, 1, tokens]
    delta: int


def encode(encoder: Any, inputs: Mapping[str, Any], *, cache_salt: str = "") -> Handoff:
    """Run a `MultimodalEncoder` on one prompt, and return a checked handoff with its rows inline.

    `inputs` is what `encoder.generate_async` takes: `prompt`, `multi_modal_data` with images or
    with videos, and perhaps `mm_processor_kwargs`. This blocks.
    """
    checkpoint = checkpoint_of(encoder)
    models.require_encoder(checkpoint.identity)
    require_own_process(encoder)
    processed = process(encoder, checkpoint, inputs)
    keys = _content_keys(processed, [checkpoint.identity.facts(), cache_salt])
    return assemble(checkpoint, processed.expansions, keys, run(encoder, processed), cache_salt)


def process(
    encoder: Any,
    checkpoint: Checkpoint,
    inputs: Mapping[str, Any],
    timings: Sequence[timing.Timing] = (),
) -> Processed:
    """Runs the engine's processor. Frame times come from `timings`, or else from `inputs`."""
    modality, media = _only_modality(inputs)
    if modality == "video":
        _require_sampled(inputs.get("mm_processor_kwargs") or {})
        timings = timings or [timing.of_video_data(checkpoint, each) for each in media]
    else:
        timings = [{}] * len(media)
    with typed_errors(encoder):
        try:
            with handles.EXPORT_LOCK, _without_hashing(encoder.input_processor):
                processed = encoder.preprocess({**inputs, "multi_modal_data": {modality: media}})
        except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
            message = f"the model's processor refuses this {modality}: {first_line(error)}"
            raise InvalidRequestError("media.unprocessable", message) from None
        processed.multimodal_params.to_tensor(_DATA)
        data = processed.multimodal_params.multimodal_data
        grids = data[modality][f"{modality}_grid_thw"]
    patches = grids.prod(dim=1)
    require_context(encoder, len(processed.prompt_token_ids))
    _require_room(encoder, int(patches.sum()), len(processed.prompt_token_ids))
    # Some releases count rows only while they hash, and skip a request that has no counts.
    num_rows = patches // checkpoint.identity.format.spatial_merge_size**2
    data.setdefault("multimodal_embedding_lengths", num_rows.tolist())
    expansions = [
        Expansion(modality=modality, text="", grid=Grid(*grid), **own)
        for grid, own in zip(grids.tolist(), timings, strict=True)
    ]
    return Processed(processed, expansions)


def run(encoder: Any, processed: Processed) -> Encoded:
    """Runs the vision tower, and opens every handle that comes back. Call it once per input."""
    params = processed.inputs.multimodal_params
    with typed_errors(encoder):
        with handles.EXPORT_LOCK:
            params.to_handle(_DATA)
        try:
            output = encoder.generate_async(processed.inputs).result()
        except BaseException:
            with suppress(Exception):  # as in `Exports.reclaim`
                params.to_tensor(_DATA)
            raise
        result = output.disaggregated_params
        mrope = handles.mrope_handles(result)
        rows = getattr(result, "multimodal_embedding_handles", None) or []
        tensors = handles.open_all([*rows, *mrope])
    if len(mrope) != 2:
        raise InternalError("mrope.missing", "the encoder gave no positions, or no delta")
    *embeddings, positions, delta = tensors
    return Encoded(
        token_ids=output.prompt_token_ids,
        rows=embeddings,
        positions=positions.cpu().numpy(),
        delta=int(delta),
    )


@contextmanager
def _without_hashing(processor: Any) -> Iterator[None]:
    """To hash, the engine counts an image's tokens at the default size, and fails at any other.

    The setting is put back, since the encoder may be the caller's.
    """
    before, processor.multimodal_hashing_supported = processor.multimodal_hashing_supported, False
    try:
        yield
    finally:
        processor.multimodal_hashing_supported = before


def _content_keys(processed: Processed, scope: object) -> list[bytes]:
    expansions, pixels = processed.expansions, processed.pixels.cpu().contiguous().view(torch.uint8)
    shares = pixels.split_with_sizes([e.grid.t * e.grid.h * e.grid.w for e in expansions])
    return [
        digest(["trtllm", str(each.grid), each.timestamps, scope], share.numpy().data)
        for each, share in zip(expansions, shares, strict=True)
    ]


def _only_modality(inputs: Mapping[str, Any]) -> tuple[str, list[Any]]:
    given = {name: each for name, each in (inputs.get("multi_modal_data") or {}).items() if each}
    # On the affected releases a mix raises inside the tower, and fails the whole batch.
    if list(given) not in (["image"], ["video"]):
        message = f"multi_modal_data must hold images or videos, but holds {sorted(given)}"
        raise InvalidRequestError("argument.invalid", message, "multi_modal_data")
    [(modality, media)] = given.items()
    return modality, media if isinstance(media, list) else [media]


def _require_sampled(options: Mapping[str, Any]) -> None:
    if options.get("do_sample_frames") is not False:
        raise InvalidRequestError(
            "options.invalid",
            "do_sample_frames must be False: when the engine samples decoded frames again, it "
            "times them as if they were the source's first frames",
            "mm_processor_kwargs.do_sample_frames",
        )


def _require_room(encoder: Any, num_patches: int, num_tokens: int) -> None:
    args = encoder.args
    tower = "encoder_max_num_tokens"
    if not getattr(args, tower, None):
        tower = "max_num_tokens"
    for name, needed, unit in [
        (tower, num_patches, "unmerged patches"),
        ("max_num_tokens", num_tokens, "prompt tokens"),
    ]:
        if needed > (room := getattr(args, name)):
            message = f"the encoder needs room for {needed} {unit}, but its {name} is {room}"
            raise LimitExceededError("limit.engine_tokens", message)


def check_alone(
    checkpoint: Checkpoint, expansion: Expansion, encoded: Encoded, limits: Limits
) -> None:
    """Checks one item as a prompt of its own. The service checks the rows' values itself."""

    def leased(rows: torch.Tensor) -> TensorHandle:
        return TensorHandle(dtype_name(rows), tuple(rows.shape), Lease("unread", "unread"))

    try:
        assemble(checkpoint, [expansion], [b"unread"], encoded, limits=limits, describe=leased)
    except InvalidHandoffError as error:
        message = f"TensorRT-LLM's encoder gave an invalid item: {error.message}"
        raise InternalError(error.rule, message, error.field) from None


def _inline(rows: torch.Tensor) -> TensorHandle:
    return TensorHandle.inline(to_numpy(rows))


def assemble(
    checkpoint: Checkpoint,
    expansions: Sequence[Expansion],
    content_keys: Sequence[bytes],
    encoded: Encoded,
    cache_salt: str = "",
    limits: Limits | None = None,
    describe: Callable[[torch.Tensor], TensorHandle] = _inline,
) -> Handoff:
    """Builds and checks a handoff from the engine's token ids, rows and positions.

    The rules derive the positions again from the grids, and so check the engine's. Where the engine
    had to guess a video's times, its positions are replaced by those of the real times.
    """
    identity, ids = checkpoint.identity, np.array(encoded.token_ids, np.int64)
    if len(encoded.rows) != len(expansions):
        raise InvalidHandoffError(
            "rows.count_mismatch",
            f"the encoder gave {len(encoded.rows)} tensors for {len(expansions)} items",
            "items",
        )
    prompt = Prompt(ids, _controls(identity.format, ids, expansions))
    items = tuple(
        replace(item, content_key=key, rows=describe(rows))
        for item, key, rows in zip(
            items_of(checkpoint, prompt, expansions), content_keys, encoded.rows, strict=True
        )
    )
    handoff = Handoff(
        model=identity,
        token_ids=tuple(ids.tolist()),
        items=items,
        mrope=Mrope(TensorHandle.inline(encoded.positions[:, 0]), encoded.delta),
        cache_salt=cache_salt,
    )
    if any(timing.is_untimed(checkpoint, each.modality) for each in expansions):
        handoff = with_implied_positions(handoff)
    return check(handoff, limits=limits).handoff


def _controls(form: PromptFormat, ids: Indices, expansions: Sequence[Expansion]) -> list[Indices]:
    """The indices of each item's control tokens in the prompt.

    Pads go to the items in order, as many as each grid has cells. A video also owns the start and
    end markers next to its pads.
    """
    counts = [e.grid.t * e.grid.cells_per_step(form.spatial_merge_size) for e in expansions]
    owed = np.repeat([form.pad_ids[each.modality] for each in expansions], counts)
    pads = np.flatnonzero(np.isin(ids, list(form.pad_ids.values())))
    if not np.array_equal(ids[pads], owed):
        message = f"the encoder's prompt has {len(pads)} pads, which are not the {len(owed)} of "
        grids = ", ".join(f"{each.modality} {each.grid}" for each in expansions)
        raise InvalidHandoffError("runs.unowned_pad", message + grids, "token_ids")
    markers = np.flatnonzero(np.isin(ids, form.group_start_ids + form.group_end_ids))
    return [
        np.union1d(own, np.intersect1d(markers, [own - 1, own + 1]))
        if expansion.modality == "video"
        else own
        for expansion, own in zip(expansions, np.split(pads, np.cumsum(counts)[:-1]), strict=True)
    ]
