"""Which tensors a checkpoint stores and whether they are quantised, without loading any."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmhandoff.core.errors import InvalidRequestError

_UNQUANTISED = ("F64", "F32", "F16", "BF16", "I64", "BOOL")  # I64 and BOOL: indices and masks


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    path: Path
    offset: int
    num_bytes: int


def stored_tensors(folder: Path) -> Iterator[StoredTensor]:
    # The safetensors library hands out only framework tensors, which would need torch here.
    for path in _weight_files(folder):
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > path.stat().st_size:
                raise InvalidRequestError("model.unloadable", f"{path} is not a safetensors file")
            header = json.loads(file.read(header_bytes))
        for name, entry in header.items():
            if name != "__metadata__":
                start, stop = entry["data_offsets"]
                offset = 8 + header_bytes + start
                yield StoredTensor(name, entry["dtype"], entry["shape"], path, offset, stop - start)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not index.is_file():
        raise InvalidRequestError("model.unloadable", f"{folder} holds no safetensors weights")
    return [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]


def quantisation_method(folder: Path) -> str | None:
    """Such as "fp8" or "awq". None if the checkpoint is not quantised."""
    with suppress(ValueError, AttributeError):  # whatever loads a malformed file reports it
        config = json.loads((folder / "config.json").read_bytes())
        for part in (config, config.get("text_config") or {}):
            if settings := part.get("quantization_config"):
                return str(settings.get("quant_method", "an unnamed method"))
    return "modelopt" if (folder / "hf_quant_config.json").is_file() else None


def quantised_tensor(folder: Path, vision_weights: str, *, vision: bool) -> str | None:
    """The name and dtype of a quantised tensor in the vision half, or else in the language half.

    Each quantiser lists the layers that it skipped in its own way, so the stored dtypes are read.
    """
    found = (
        f"{tensor.name} is {tensor.dtype}"
        for tensor in stored_tensors(folder)
        if tensor.dtype not in _UNQUANTISED
        and bool(re.fullmatch(vision_weights, tensor.name)) == vision
    )
    return min(found, default=None)
