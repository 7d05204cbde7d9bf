"""A checkpoint's identity, read from its files, so that neither side loads the other's half."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.keys import digest

_PROCESSOR_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# What a tool writes when it saves a checkpoint again, without changing the model.
_BOOKKEEPING = ("transformers_version", "dtype", "torch_dtype", "_name_or_path")


def vision_digest(folder: Path, weight_names: str) -> str:
    """`weight_names` matches the tower's tensors, and its group 1 is the name less any prefix."""
    tensors = {}
    for path in _weight_files(folder):
        for name, description in _hashed_tensors(path, re.compile(weight_names)):
            tensors[name] = description
    if not tensors:
        raise InvalidRequestError("model.unloadable", f"{folder} holds no vision weights")
    config = _settings(json.loads((folder / "config.json").read_bytes()))
    return _short([tensors, config.get("vision_config"), config.get("scale_factor")])


def tokenizer_digest(vocabulary: Mapping[str, int]) -> str:
    return _short(vocabulary)


def processor_digest(folder: Path) -> str:
    found: dict[str, object] = {}
    for path in (folder / name for name in _PROCESSOR_FILES):
        if path.is_file():
            text = path.read_text(encoding="utf-8")
            found[path.name] = _settings(json.loads(text)) if path.suffix == ".json" else text
    return _short(found)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not index.is_file():
        raise InvalidRequestError("model.unloadable", f"{folder} holds no safetensors weights")
    return [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]


def _hashed_tensors(path: Path, names: re.Pattern[str]) -> Iterator[tuple[str, object]]:
    # The safetensors library hands out only framework tensors, which would need torch here.
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > path.stat().st_size:
            raise InvalidRequestError("model.unloadable", f"{path} is not a safetensors file")
        for name, entry in json.loads(file.read(header_bytes)).items():
            if match := names.fullmatch(name):
                start, stop = entry["data_offsets"]
                file.seek(8 + header_bytes + start)
                content = blake3(file.read(stop - start)).hexdigest()
                yield match[1], [entry["dtype"], entry["shape"], content]


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _settings(value) for key, value in config.items() if key not in _BOOKKEEPING}


def _short(description: object) -> str:
    return digest(description)[:16].hex()
