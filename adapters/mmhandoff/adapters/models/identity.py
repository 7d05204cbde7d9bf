"""A checkpoint's identity, read from its files, so that neither side loads the other's half."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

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
# The keys of a config that have no bearing on rows.
OF_LANGUAGE = frozenset(
    (
        *("text_config", "quantization_config", "architectures", "tie_word_embeddings"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "initializer_range"),
    )
)


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    path: Path
    offset: int
    num_bytes: int


def vision_digest(folder: Path, weight_names: str, whole_config: bool = False) -> str:
    """`weight_names` matches the towers' tensors, and its group 1 is the name less any prefix.

    `whole_config` is for a model of which it is not known which settings shape its rows.
    """
    tensors = {}
    for tensor in stored_tensors(folder):
        if match := re.fullmatch(weight_names, tensor.name):
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset)
                content = blake3(file.read(tensor.num_bytes)).hexdigest()
            tensors[match[1]] = [tensor.dtype, tensor.shape, content]
    if not tensors:
        raise InvalidRequestError("model.unloadable", f"{folder} holds no vision weights")
    config = _settings(json.loads((folder / "config.json").read_bytes()))
    if whole_config:
        return short_digest([tensors, {key: config[key] for key in config.keys() - OF_LANGUAGE}])
    return short_digest([tensors, config.get("vision_config"), config.get("scale_factor")])


def tokenizer_digest(vocabulary: Mapping[str, int]) -> str:
    return short_digest(vocabulary)


def processor_digest(folder: Path) -> str:
    found: dict[str, object] = {}
    for path in (folder / name for name in _PROCESSOR_FILES):
        if path.is_file():
            text = path.read_text(encoding="utf-8")
            found[path.name] = _settings(json.loads(text)) if path.suffix == ".json" else text
    return short_digest(found)


def short_digest(description: object) -> str:
    return digest(description)[:16].hex()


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


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _settings(value) for key, value in config.items() if key not in _BOOKKEEPING}
