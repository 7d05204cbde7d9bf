"""The engine's input processor, and its own handoff. Of media, it takes only Qwen's."""

import hashlib
from contextlib import suppress
from dataclasses import fields
from itertools import accumulate, groupby

import numpy as np
import torch

from tests.trtllm.stand_in import values, zoo
from tests.trtllm.stand_in.values import require

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


class InputProcessor:
    def __init__(self, processor, model, is_fixed):
        self._processor, self._model, self._kind = processor, model, zoo.kind_of(model)
        self._is_fixed = is_fixed
        if self._kind.is_split:
            self.support_mm_disagg = True
        self.multimodal_hashing_supported = None

    def get_mm_token_ids(self):
        tokens = list(self._kind.row_tokens)
        return torch.tensor(self._processor.tokenizer.convert_tokens_to_ids(tokens))

    def get_mm_special_token_ids(self):
        return None

    def from_media(self, inputs):
        """The first prompt settles whether it hashes, even if that prompt is itself at fault."""
        if self.multimodal_hashing_supported is None:
            self.multimodal_hashing_supported = False
            with suppress(Exception):
                made = self._process(inputs, hashes=True)
                self.multimodal_hashing_supported = True
                return made
        return self._process(inputs, self.multimodal_hashing_supported)

    def _process(self, inputs, hashes):
        media, options = inputs["multi_modal_data"], dict(inputs.get("mm_processor_kwargs") or {})
        if videos := media.get("video"):
            options["videos"] = [_stacked(each.frames) for each in videos]
        if videos and self._kind.passes_video_metadata:
            options["video_metadata"] = [
                each.metadata | {"total_num_frames": len(each.frames)} for each in videos
            ]
            options.setdefault("do_sample_frames", True)
        first = (videos[0].frames if videos else media["image"])[0]
        made = self._processor(
            text=[inputs["prompt"]],
            images=media.get("image"),
            do_rescale=not isinstance(first, torch.Tensor),
            return_tensors="pt",
            **options,
        )
        given = {name: value for name, value in made.items() if "pixel" not in name}
        positions, delta = self._model.model.get_rope_index(**given)
        data = {"mrope_config": mrope(positions.contiguous(), delta.to(torch.int32))}
        lengths = []
        for modality in media:
            grids = made[f"{modality}_grid_thw"]
            data[modality] = {
                PIXELS[modality]: made[PIXELS[modality]].to(self._model.dtype),
                f"{modality}_grid_thw": grids,
            }
            lengths += (grids.prod(1) // 4).tolist()
        ids = made["input_ids"][0].tolist()
        if hashes or self._is_fixed:
            data["multimodal_embedding_lengths"] = lengths
        values.maybe_compute_mm_embed_cumsum(ids, {"multimodal_data": data}, self)
        spans = self._hashed(media, ids, lengths) if hashes else None
        params = values.MultimodalParams(multimodal_input=spans, multimodal_data=data)
        params.to_handle("multimodal_data")
        return ids, params

    def _hashed(self, media, ids, lengths):
        """It counts an image's tokens at the default size, whatever the request's options."""
        if images := media.get("image"):
            resizer = self._processor.image_processor
            grids = resizer(images, do_rescale=False, return_tensors="pt")["image_grid_thw"]
            require(sum(lengths) == grids.prod(1).sum() // 4, "the lengths do not match the pads")
        hashes = [_hash(each) for items in media.values() for each in items]
        return values.MultimodalInput(multimodal_hashes=hashes, **self._runs(ids, lengths))

    def from_handles(self, inputs, params):
        rows = params.multimodal_embedding_handles
        require(self._kind.is_split, "disaggregated inference is not supported for this model")
        width = zoo.row_width(self._model)
        require(all(each["tensor_size"][1:] == [width] for each in rows), "width", RuntimeError)
        lengths = [each["tensor_size"][0] for each in rows]
        if self._kind.reads_layout and (layout := getattr(params, "multimodal_input_layout", None)):
            require(layout.multimodal_embedding_lengths == lengths, "embedding lengths differ")
            types = layout.item_types or []
            require(len(types) == len(rows) and set(types) <= {0, 1}, "an item has no type")
            ids = list(layout.prompt_token_ids)
            runs = {each.name: getattr(layout, each.name) for each in fields(values.Runs)}
        else:
            require(inputs.get("prompt"), "a text prompt is required")
            ids, runs = self._rebuilt(inputs["prompt"], lengths)
        data = {"multimodal_embedding": rows, "multimodal_embedding_lengths": lengths}
        if positions := params.mrope_position_ids_handle:
            is_right = positions["tensor_size"] == [3, 1, len(ids)]
            require(is_right or not self._is_fixed, "the mRoPE shape is not the prompt's")
            data["mrope_config"] = mrope(positions, params.mrope_position_deltas_handle)
        values.maybe_compute_mm_embed_cumsum(ids, {"multimodal_data": data}, self)
        spans = values.MultimodalInput(multimodal_hashes=params.multimodal_hashes, **runs)
        return ids, values.MultimodalParams(multimodal_input=spans, multimodal_data=data)

    def _rebuilt(self, prompt, lengths):
        """The fault: each placeholder becomes one run, with no timestamps or frame markers."""
        ids, starts, left = [], [], list(lengths)
        for token in self._processor.tokenizer.encode(prompt):
            is_pad = token in self.get_mm_token_ids()
            starts += [len(ids) - 1] * is_pad
            ids += [token] * (left.pop(0) if is_pad else 1)
        with_marker = [length + 1 for length in lengths]
        return ids, {"multimodal_positions": starts, "multimodal_lengths": with_marker}

    def _runs(self, ids, lengths):
        pads = [index for index, token in enumerate(ids) if token in self.get_mm_token_ids()]
        items = []
        for stop, length in zip(accumulate(lengths), lengths, strict=True):
            stretches = groupby(enumerate(pads[stop - length : stop]), lambda at: at[1] - at[0])
            items.append([[index for _, index in run] for _, run in stretches])
        return {
            "multimodal_positions": [runs[0][0] for runs in items],
            "multimodal_lengths": list(lengths),
            "multimodal_item_run_cu_offsets": [0, *accumulate(map(len, items))],
            "multimodal_run_positions": [run[0] for runs in items for run in runs],
            "multimodal_run_lengths": [len(run) for runs in items for run in runs],
        }


def mrope(positions, delta):
    return {"mrope_position_ids": positions, "mrope_position_deltas": delta}


def _stacked(frames):
    return torch.stack(frames) if isinstance(frames[0], torch.Tensor) else frames


def _hash(item):
    metadata = getattr(item, "metadata", {})
    require(None not in metadata.values(), "None cannot be hashed")
    hasher = hashlib.sha256(repr(metadata).encode())
    for frame in getattr(item, "frames", [item]):
        hasher.update(np.asarray(frame).tobytes())
    return np.frombuffer(hasher.digest(), np.int32).tolist()
