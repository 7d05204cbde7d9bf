"""The handoff, as frozen values. Making one checks nothing: see `check`."""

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
    """The protocol version that a handoff was written in.

    A receiver refuses another `major`, and any of `required_features` that it does not know. It
    accepts every `minor`.
    """

    major: int = MAJOR
    minor: int = MINOR
    required_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Span(Value):
    """`length` consecutive tokens or rows, the first at index `offset`."""

    offset: int
    length: int

    @property
    def stop(self) -> int:
        """One past the last index."""
        return self.offset + self.length

    def __str__(self) -> str:
        return f"[{self.offset}, {self.stop})"


@dataclass(frozen=True)
class Grid(Value):
    """An item's size in patches, before spatial merging and before pruning.

    `t` counts steps, which are a video's frame groups or an image's tiles. `h` and `w` are the
    height and width of each step.
    """

    t: int
    h: int
    w: int

    def cells_per_step(self, merge_size: int) -> int:
        """The rows that one step has before pruning, given the model's `spatial_merge_size`."""
        return (self.h // merge_size) * (self.w // merge_size)

    def __str__(self) -> str:
        return f"[{self.t}, {self.h}, {self.w}]"


@dataclass(frozen=True)
class FrameGroup(Value):
    """The frames of a video that the vision tower turns into one step of the grid.

    Attributes:
        timestamp: Seconds from the video's first frame. `check` refuses None.
        rows: This group's part of the item's rows. It is empty if pruning kept nothing.
        timestamp_tokens: The prompt tokens that spell the timestamp or other label. None for a
            model that writes a video as a single run.
        time_offset: What is added to the time axis of this group's mRoPE positions.
    """

    timestamp: float | None
    rows: Span
    timestamp_tokens: Span | None = None
    time_offset: int = 0


@dataclass(frozen=True, kw_only=True)
class Item(Value):
    """One image, video or audio clip, and where it lies in the prompt.

    Attributes:
        modality: "image", "video" or "audio".
        content_key: A digest of all that the rows depend on. It is only a claim until the encoder
            has confirmed it.
        grid: The size in patches. All zeros if the item has `gridless_rows`.
        runs: Each unbroken stretch of the item's pads, in order. Row i belongs at its i-th pad.
        rows: The embeddings, `[num_pads, model.row_width]`, inline or under a lease.
        special_token_offsets: The prompt indices of the item's frame markers and tile tags.
        groups: A video's frame groups. Empty for any other item.
        seconds_per_step: Seconds per step of `grid.t`, for a model that derives positions from it.
        retention_mask: For a pruned video, one bit per cell of the merged grid, set if the cell
            was kept. `kept_cells` decodes it.
        gridless_rows: The number of rows before pruning, for an item with no grid, such as audio.
    """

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
        """The number of the item's placeholder tokens, which is also its number of rows."""
        return sum(run.length for run in self.runs)

    def kept_cells(self) -> NDArray[np.int64]:
        """For each row, its index in the merged grid before pruning."""
        if self.retention_mask is None:
            return np.arange(self.num_pads)
        bits = np.unpackbits(np.frombuffer(self.retention_mask, np.uint8), bitorder="little")
        return np.flatnonzero(bits)


@dataclass(frozen=True)
class Mrope(Value):
    """The prompt's positions, for a model with mRoPE.

    Attributes:
        positions: `[3, prompt length]`, inline: the time, height and width axes.
        delta: A generated token at index i has position i + delta. `check` refuses None.
    """

    positions: TensorHandle
    delta: int | None


@dataclass(frozen=True, kw_only=True)
class Handoff(Value):
    """A prompt as the encoder laid it out. Pass it to `check` before slicing it.

    Whoever has a handoff can read its leased rows, so treat it as a secret.

    Attributes:
        model: The model that it was made for.
        token_ids: The whole prompt, with every placeholder expanded.
        items: The media, in prompt order.
        mrope: The positions. None for a model whose positions are the tokens' indices.
        cache_salt: Requests share cached work only if their salts are equal.
        extensions: An engine's own metadata, as one msgpack object for each name.
        version: The protocol version, and the features that a receiver needs.
    """

    model: ModelIdentity
    token_ids: tuple[int, ...] = field(repr=False)
    items: tuple[Item, ...] = ()
    mrope: Mrope | None = None
    cache_salt: str = field(default="", repr=False)
    extensions: Mapping[str, bytes] = field(default_factory=dict, hash=False)
    version: Version = Version()

    @property
    def leases(self) -> tuple[Lease, ...]:
        """The lease of each item whose rows are still on the encoder."""
        return tuple(item.rows.source for item in self.items if isinstance(item.rows.source, Lease))
