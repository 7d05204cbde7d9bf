"""The handoff, as frozen values. They may hold anything, and they cannot slice: see `check`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.tensor import Lease, TensorHandle
from mmhandoff.core.value import Value

MAJOR = 1
MINOR = 1


@dataclass(frozen=True)
class Version(Value):
    major: int = MAJOR
    minor: int = MINOR
    required_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Span(Value):
    offset: int
    length: int

    @property
    def stop(self) -> int:
        return self.offset + self.length

    def __str__(self) -> str:
        return f"[{self.offset}, {self.stop})"


@dataclass(frozen=True)
class Grid(Value):
    t: int
    h: int
    w: int

    def cells_per_step(self, merge_size: int) -> int:
        return (self.h // merge_size) * (self.w // merge_size)

    def __str__(self) -> str:
        return f"[{self.t}, {self.h}, {self.w}]"


@dataclass(frozen=True)
class FrameGroup(Value):
    timestamp: float | None
    rows: Span
    timestamp_tokens: Span | None = None
    time_offset: int = 0


@dataclass(frozen=True, kw_only=True)
class Item(Value):
    modality: str
    content_key: bytes
    grid: Grid
    runs: tuple[Span, ...]
    rows: TensorHandle
    special_token_offsets: tuple[int, ...] = ()
    groups: tuple[FrameGroup, ...] = ()
    seconds_per_step: float | None = None
    retention_mask: bytes | None = None
    gridless_rows: int = 0

    @property
    def num_pads(self) -> int:
        return sum(run.length for run in self.runs)

    def kept_cells(self) -> NDArray[np.int64]:
        """For each row, its index in the merged grid before pruning."""
        if self.retention_mask is None:
            return np.arange(self.num_pads)
        bits = np.unpackbits(np.frombuffer(self.retention_mask, np.uint8), bitorder="little")
        return np.flatnonzero(bits)


@dataclass(frozen=True)
class Mrope(Value):
    positions: TensorHandle
    delta: int | None


@dataclass(frozen=True, kw_only=True)
class Handoff(Value):
    model: ModelIdentity
    token_ids: tuple[int, ...] = field(repr=False)
    items: tuple[Item, ...] = ()
    mrope: Mrope | None = None
    cache_salt: str = field(default="", repr=False)
    extensions: Mapping[str, bytes] = field(default_factory=dict, hash=False)
    version: Version = Version()

    @property
    def leases(self) -> tuple[Lease, ...]:
        return tuple(item.rows.source for item in self.items if isinstance(item.rows.source, Lease))
