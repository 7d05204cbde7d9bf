"""Finds a back end by name, among the entry points of what is installed."""

from __future__ import annotations

import json
import logging
import time
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from mmhandoff.adapters.interface import Backend, FetchesInWorkers
from mmhandoff.adapters.models.hub import model_folder
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.server.settings import PrefillSettings, ServiceSettings

_log = logging.getLogger("mmhandoff.server")


def load(settings: ServiceSettings) -> tuple[Any, Path]:
    """An `Engine` for prefill's settings, and otherwise an `Encoder`; and the model's folder."""
    prefill = settings if isinstance(settings, PrefillSettings) else None
    known = entry_points(group="mmhandoff.engines" if prefill else "mmhandoff.encoders")
    if settings.engine not in known.names:
        message = f"engine {settings.engine!r} is not one of {', '.join(sorted(known.names))}"
        raise InvalidRequestError("setting.invalid", message)
    engine_args = _engine_args(settings.engine_args)
    _log.info("loading %s", settings.model)
    began = time.monotonic()
    try:
        kind = known[settings.engine].load()
        backend = Backend(
            name=settings.model,
            folder=model_folder(settings.model),
            device=settings.device,
            dtype=settings.dtype,
            limits=settings.limits,
            engine_args=engine_args,
            allowed_types=settings.allow_model_type,
        )
        if prefill:
            backend = replace(
                backend,
                chunk_tokens=prefill.chunk_tokens,
                prefix_cache_bytes=prefill.prefix_cache_bytes,
            )
        if prefill and isinstance(kind, FetchesInWorkers):
            loaded = kind.with_intake(backend, prefill.intake)
        else:
            loaded = kind(backend)
    except ImportError as error:
        missing = error.name or " ".join(str(error).split())[:200]
        raise InvalidRequestError(
            "extra.missing",
            f"engine {settings.engine!r} needs {missing}; install mmhandoff[{settings.engine}]",
        ) from None
    _log.info("loaded in %.1f s", time.monotonic() - began)
    return loaded, backend.folder


def _engine_args(given: str) -> dict[str, Any]:
    try:
        arguments = json.loads(Path(given[1:]).read_bytes() if given.startswith("@") else given)
        if not isinstance(arguments, dict):
            raise ValueError(f"it is a {type(arguments).__name__}")
    except (OSError, ValueError) as error:
        message = f"--engine-args is not a JSON object, or @FILE that holds one: {error}"
        raise InvalidRequestError("setting.invalid", message) from None
    return arguments
