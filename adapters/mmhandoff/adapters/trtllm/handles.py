"""The engine's shared-tensor handles. Each export holds memory until it is opened, once.

No handle leaves this host or enters a handoff: it names memory, and opening one trusts it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

Handle = dict[str, Any]

# The fields of the engine's `DisaggregatedParams` that hold handles.
_MROPE_FIELDS = ("mrope_position_ids_handle", "mrope_position_deltas_handle")
FIELDS = ("multimodal_embedding_handles", *_MROPE_FIELDS)

_log = logging.getLogger("mmhandoff.trtllm")
# An export changes torch's sharing strategy for the whole process, and then changes it back.
EXPORT_LOCK = threading.Lock()


class Exports:
    """The handles of one request, which the engine's worker opens if it takes the request."""

    def __init__(self) -> None:
        self._unopened: list[Handle] = []

    def add(self, tensor: torch.Tensor) -> Handle:
        with EXPORT_LOCK:
            handle: Handle = _container().from_tensor(tensor).dump_to_dict()
        self._unopened.append(handle)
        return handle

    def add_by_value(self, tensor: torch.Tensor) -> Handle:
        """Puts the bytes in the handle itself. A release that can do so needs that to decode."""
        if not hasattr(container := _container(), "from_tensor_bytes"):
            return self.add(tensor)
        handle: Handle = container.from_tensor_bytes(tensor).dump_to_dict()
        return handle

    def reclaim(self) -> None:
        """Frees the handles of a failed request, whether or not the worker opened them.

        They name files in host memory. A file that the worker has opened and dropped is gone, and
        cannot be opened. A file that it still has is unlinked early, and the worker's mapping stays
        whole.
        """
        handles, self._unopened = self._unopened, []
        for handle in handles:
            with suppress(Exception):
                _open(handle)

    @contextmanager
    def reclaimed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.reclaim()
            raise


def open_all(handles: Iterable[Handle]) -> list[torch.Tensor]:
    """If one handle cannot be opened, the rest are still freed."""
    rest = iter(handles)
    try:
        return [_open(handle) for handle in rest]
    finally:
        discard(rest)


def discard(handles: Iterable[Handle]) -> None:
    """Opening a handle and dropping its tensor is what frees the memory."""
    for handle in handles:
        try:
            _open(handle)
        except Exception as error:  # its producer has gone, or is this process
            _log.warning("could not release a TensorRT-LLM handle: %s", error)


def mrope_handles(params: Any) -> list[Handle]:
    """The mRoPE handles of a result's `DisaggregatedParams`, which may be None."""
    return [handle for name in _MROPE_FIELDS if (handle := getattr(params, name, None)) is not None]


def _open(handle: Handle) -> torch.Tensor:
    tensor: torch.Tensor = _container().from_dict(handle).get_local_view()
    return tensor


def _container() -> Any:
    from tensorrt_llm._torch.shared_tensor import SharedTensorContainer

    return SharedTensorContainer
