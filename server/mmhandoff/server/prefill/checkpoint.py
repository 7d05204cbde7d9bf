"""What a checkpoint's files say about answers, whichever engine runs it."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmhandoff.core import features
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import Sampling
from mmhandoff.server.prefill.text import Vocabulary
from mmhandoff.v1 import prefill_pb2

if TYPE_CHECKING:
    from mmhandoff.adapters.models.response import ResponseFormat

_log = logging.getLogger("mmhandoff.server")

_RECOMMENDED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def recommended_sampling(folder: Path | None, offered: Collection[str]) -> prefill_pb2.Sampling:
    """Only what the file states: transformers' own defaults, such as a `top_k` of 50, are not."""
    stated = _read(folder, "generation_config.json")
    if stated.get("do_sample") is False:
        stated["temperature"] = 0
    recommended = prefill_pb2.Sampling()
    for name in _RECOMMENDED:
        if (value := stated.get(name)) is None:
            continue
        try:
            one = prefill_pb2.Sampling(**{name: value})
            needs = features.of_sampling(Sampling.from_proto(one))
        except (TypeError, ValueError, InvalidRequestError):
            _log.warning("generation_config.json's %s of %.40r is out of range", name, value)
            continue
        if name in offered or name not in features.OF_ENGINES:
            recommended.MergeFrom(one)
        elif needs:
            _log.warning("generation_config.json recommends a %s, which this engine lacks", name)
    return recommended


def response_format(folder: Path | None, vocabulary: Vocabulary) -> ResponseFormat | None:
    """None if answers cannot be parsed."""
    own = _read(folder, "tokenizer_config.json").get("response_template")
    model_type = _read(folder, "config.json").get("model_type")
    if own is None and model_type is None:  # spares the seconds that transformers takes to import
        return None
    try:
        from mmhandoff.adapters.models.response import ResponseFormat, find_template

        if template := find_template(own, model_type):
            return ResponseFormat(template, vocabulary.tokenizer, vocabulary.special)
        _log.info("parse_response is not offered: the model has no response template")
    except ImportError as error:
        _log.info("parse_response is not offered: it needs a newer transformers (%s)", error)
    except (ValueError, TypeError) as error:
        _log.warning("parse_response is not offered: the response template is wrong (%s)", error)
    return None


def _read(folder: Path | None, name: str) -> dict[str, Any]:
    if folder is None or not (folder / name).is_file():
        return {}
    try:
        return {**json.loads((folder / name).read_bytes())}
    except (OSError, ValueError, TypeError) as error:  # the engine has loaded without it
        _log.warning("%s is ignored, as it cannot be read as a JSON object: %s", name, error)
        return {}
