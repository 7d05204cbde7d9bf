"""A checkpoint's identity, read from its files, so that neither side loads the other's half."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from mmhandoff.adapters.models.weight_files import stored_tensors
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
LANGUAGE_KEYS = frozenset(
    (
        *("text_config", "quantization_config", "architectures", "tie_word_embeddings"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "initializer_range"),
    )
)


def vision_digest(folder: Path, weight_names: str, whole_config: bool = False) -> str:
    """`weight_names` matches the towers' tensors, and its group 1 is the name less any prefix.

    `whole_config` digests every setting but the language model's. It is for a family where we do
    not know which settings shape the rows.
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
        return short_digest([tensors, {key: config[key] for key in config.keys() - LANGUAGE_KEYS}])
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


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _settings(value) for key, value in config.items() if key not in _BOOKKEEPING}
