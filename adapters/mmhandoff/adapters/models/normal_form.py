"""Digests of what a tower and a processor are, however a release has written them down.

A quantised release has its original's tower and processor, but the tool that made it saved them
again: with defaults spelt out or left out, in other files, and perhaps cast to float16. So these
digests are of the settings that transformers ends up with. A setting counts only if transformers
reads it and it is not the default, since the two services may have different versions.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from blake3 import blake3
from safetensors import safe_open

from mmhandoff.adapters.models.identity import LANGUAGE_KEYS, short_digest
from mmhandoff.adapters.models.weight_files import stored_tensors


def of_tower(folder: Path, weight_names: str, config: Any, whole_config: bool) -> str:
    """`weight_names` and `whole_config` are as for `identity.vision_digest`."""
    # The casts start an OpenMP team, which lasts as long as the thread that calls them. With more
    # team threads than cores, even idle ones, OpenMP puts the model's threads to sleep between ops.
    with ThreadPoolExecutor(1) as short_lived:
        tensors = short_lived.submit(_tensors, folder, weight_names).result()
    if whole_config:
        return short_digest([tensors, _own_settings(config, LANGUAGE_KEYS)])
    vision = _own_settings(config.vision_config)
    return short_digest([tensors, vision, getattr(config, "scale_factor", None)])


def _own_settings(config: Any, leaving: Collection[str] = ()) -> dict[str, object]:
    own = {field.name for field in fields(config)} - {"initializer_range", *leaving}
    own -= {field.name for field in fields(transformers.PreTrainedConfig)}
    parts = {name: getattr(config, name) for name in own & config.sub_configs.keys()}
    inner = {name: part and _own_settings(part) for name, part in parts.items()}
    return _not_default(config, own - parts.keys()) | inner


def of_processor(processor: Any) -> str:
    described = [processor.chat_template, getattr(processor, "image_seq_len", None)]
    for resizer in (processor.image_processor, processor.video_processor):
        # The two bounds have gone into `size`, whose default some versions overwrite with them.
        names = resizer.valid_kwargs.__annotations__.keys() - {"size", "min_pixels", "max_pixels"}
        kind = type(resizer).__name__
        described.append([kind, dict(resizer.size), _not_default(resizer, names)])
    return short_digest(described)


def _tensors(folder: Path, weight_names: str) -> dict[str, object]:
    tensors: dict[str, object] = {}
    for stored in stored_tensors(folder):
        if match := re.fullmatch(weight_names, stored.name):
            with safe_open(stored.path, "pt") as file:
                tensors[match[1]] = [stored.shape, _as_float16(file.get_tensor(stored.name))]
    return tensors


def _as_float16(weight: torch.Tensor) -> str:
    """A cast from bfloat16 loses bits near zero, so only the narrower form can be compared."""
    narrow = weight.to(torch.float16)
    content = blake3(narrow.numpy().tobytes())
    content.update(weight[narrow.isinf()].double().numpy().tobytes())
    return content.hexdigest()


def _not_default(loaded: Any, names: Iterable[str]) -> dict[str, object]:
    stated, default = loaded.to_dict(), type(loaded)().to_dict()
    pairs = {name: (_plain(stated.get(name)), _plain(default.get(name))) for name in names}
    return {name: value for name, (value, usual) in pairs.items() if value != usual}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, int) else value  # 2 and 2.0 are one setting
