"""Copies rows between the host and a GPU, through two pinned buffers.

One buffer crosses the bus while the host fills or empties the other. The store's own memory is
not pinned, since its pages are given back to the system as items come and go.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import cycle
from typing import Any

import torch

_BUFFER_BYTES = 8 << 20

_one_copy = threading.Lock()
_Piece = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a target, its buffer and its source


@torch.inference_mode()
def copy_rows(target: torch.Tensor, source: torch.Tensor) -> None:
    """The two have one shape and dtype. The host's memory may be reused as soon as this returns."""
    if target.is_cuda == source.is_cuda:
        target.copy_(source)
        return
    move, device = (_upload, target.device) if target.is_cuda else (_download, source.device)
    with _one_copy:
        move(_pieces(target, source, _pinned()), torch.cuda.current_stream(device))


@cache
def _pinned() -> Sequence[torch.Tensor]:
    return torch.empty(2, _BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True).unbind()


def _pieces(
    target: torch.Tensor, source: torch.Tensor, buffers: Sequence[torch.Tensor]
) -> Iterator[_Piece]:
    targets = target.view(-1).view(torch.uint8)
    sources = source.contiguous().view(-1).view(torch.uint8)
    size = len(buffers[0])
    for start, buffer in zip(range(0, len(sources), size), cycle(buffers)):
        piece = sources[start : start + size]
        yield targets[start : start + size], buffer[: len(piece)], piece


def _upload(pieces: Iterable[_Piece], stream: Any) -> None:
    for target, buffer, source in pieces:
        buffer.copy_(source)
        stream.synchronize()  # the other buffer has left, and may be filled next
        target.copy_(buffer, non_blocking=True)
    stream.synchronize()


def _download(pieces: Iterable[_Piece], stream: Any) -> None:
    arrived = None
    for target, buffer, source in pieces:
        buffer.copy_(source, non_blocking=True)
        if arrived:
            torch.Tensor.copy_(*arrived)
        stream.synchronize()
        arrived = target, buffer
    if arrived:
        torch.Tensor.copy_(*arrived)
