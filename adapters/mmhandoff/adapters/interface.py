"""What the services ask of a back end.

A back end is a class, registered under the entry-point group `mmhandoff.encoders` or
`mmhandoff.engines`, whose constructor takes a `Backend`. If it has a method `close`, that is
called before the process exits. A back end that can never work again raises `UnavailableError`
with the rule "engine.dead", and its service then exits.

An engine that prefills in chunks of one size, counted from the end of any prefix-cache hit, may
give that size as its attribute `chunk_tokens`.
"""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.handoff import Grid, Handoff
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.sampling import Sampling
from mmhandoff.core.tensor import Array
from mmhandoff.core.window import Window
from mmhandoff.transport.intake import IntakeSettings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

__all__ = [
    "Backend",
    "Encoder",
    "Engine",
    "Expansion",
    "Media",
    "Options",
    "RowSource",
    "SampledVideo",
    "Sampling",
    "Step",
    "Turn",
]

Options = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The service's settings for the back end that it loads."""

    name: str  # what the operator called the model
    folder: Path
    device: str = "auto"
    dtype: str = "auto"
    limits: Limits
    chunk_tokens: int = 512
    prefix_cache_bytes: int = 0
    engine_args: Options = field(default_factory=dict)  # a back end must refuse any it does not use
    allowed_types: tuple[str, ...] = ()  # model types to serve though they are not listed


@dataclass(frozen=True, kw_only=True)
class SampledVideo:
    """Frames with their times. At a constant rate, `times[i] == indices[i] / fps`."""

    frames: Array  # [count, height, width, 3], uint8 RGB
    times: tuple[float, ...]
    indices: tuple[int, ...] | None
    fps: float | None
    total_frames: int | None
    duration: float | None


@dataclass(frozen=True)
class Media:
    """One item as the caller sent it."""

    modality: str
    content: bytes | bytearray | SampledVideo  # a file, or frames that the caller sampled


@dataclass(frozen=True, kw_only=True)
class Expansion:
    """All that is needed to write one item into any prompt."""

    modality: str
    text: str  # what the model's processor puts in place of the item's placeholder
    grid: Grid
    timestamps: tuple[float, ...] = ()
    seconds_per_step: float | None = None  # between frame groups, if positions follow time
    time_offsets: tuple[int, ...] = ()  # each group's time position, if the gaps are uneven


@dataclass(frozen=True)
class Turn:
    """One message of a chat, with an `Expansion` in place of each item."""

    role: str
    content: str | tuple[str | Expansion, ...]  # as the caller wrote it: a string, or parts
    # "name", "tool_call_id", "tool_calls" and "reasoning_content", as chat templates take them.
    extras: Mapping[str, Any] = field(default_factory=dict)


def expansions_in(turns: Sequence[Turn]) -> list[Expansion]:
    parts = (part for turn in turns if not isinstance(turn.content, str) for part in turn.content)
    return [part for part in parts if isinstance(part, Expansion)]


class Encoder(Protocol):
    """Every method blocks. `prepare` and `lay_out` run on one thread, and the tower on another."""

    model: ModelIdentity
    context_tokens: int

    def options_for(self, options: Options, modalities: Collection[str]) -> Mapping[str, Options]:
        """Split a request's processor options by modality, refusing those it cannot honour.

        `modalities` has an entry for each of the request's items.
        """

    def prepare(self, media: Media, options: Options) -> tuple[Expansion, Iterator[Array]]:
        """Decode and process one item. The iterator runs the vision tower, some rows at a time."""

    def lay_out(self, turns: Sequence[Turn]) -> Handoff:
        """The unpruned layout. Items have no content key, and their rows have no source."""


class RowSource(Protocol):
    async def gather(self, window: Window) -> Array:
        """What `window.gather` gives, once those rows have arrived and been verified.

        Rows before the first window are never fetched, so no later window may begin before it.
        """

    async def read(self, window: Window) -> list[Array]:
        """Every item's whole tensor, once the rows of `window` are in it. Other rows may be unset.

        The memory is lent, and may be read-only. Copy what is needed, and then call `verify`.
        """

    def verify(self) -> None:
        """Raise if what was read may have been overwritten."""

    def credit(self, num_bytes: int, transport: str) -> None:
        """Count rows that the engine's own worker has fetched."""


@dataclass(frozen=True)
class Step:
    """One generated token."""

    token_id: int
    logprob: float
    is_end: bool  # the token is one of the model's end-of-sequence tokens
    cached_tokens: int  # of the prompt, which the prefix cache supplied
    extensions: Mapping[str, bytes] = field(default_factory=dict)  # the last step's are sent
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token id, log-prob), likeliest first


class Engine(Protocol):
    model: ModelIdentity
    context_tokens: int
    prefix_reuse: bool
    tokenizer: Tokenizer

    def generate(
        self, checked: CheckedHandoff, rows: RowSource, sampling: Sampling
    ) -> AsyncGenerator[Step, None]:
        """Yield tokens until closed, without blocking the loop. The service decides when to stop.

        Content keys have been confirmed, and `rows` is closed after the first step. An engine that
        stops of its own accord ends the answer, as "length".
        """


# The protocols above are released, so they cannot gain members. Whatever else a back end can do is
# an optional protocol below. Nothing below is public.


@dataclass(frozen=True, kw_only=True)
class TemplateInputs:
    """What a chat template is given beside the turns."""

    tools: Sequence[Mapping[str, Any]] = ()
    arguments: Options = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@runtime_checkable
class RendersWholeChats(Protocol):
    """An `Encoder` that honours `Turn.extras` and `TemplateInputs`.

    With any other encoder, the service refuses a chat that has them.
    """

    def lay_out_chat(self, turns: Sequence[Turn], inputs: TemplateInputs) -> Handoff:
        """As `Encoder.lay_out`, with more inputs for the template."""


@runtime_checkable
class TakesPartOptions(Protocol):
    """An `Encoder` that honours processor options on a single content part.

    With any other encoder, the service refuses a chat that has them.
    """

    def options_for_part(self, of_chat: Options, own: Options, modality: str) -> Options:
        """Merge the part's `own` options into `of_chat`, which came from `options_for`."""


@dataclass(frozen=True, kw_only=True)
class FrameList:
    """A `SampledVideo` whose frames are image files. Only `PlansItems` is given one."""

    modality: ClassVar[str] = "video"
    files: Sequence[bytes | bytearray]
    timing: Mapping[str, Any]  # the other fields of a `SampledVideo`


@dataclass(frozen=True)
class Piece:
    """A part of an item that the tower can run alone: an image, some tiles or some frame groups."""

    grid: Grid  # the item's grid, with `t` counting only the steps in this piece
    pixels: Any  # in the back end's own form


@dataclass(frozen=True, kw_only=True)
class Plan:
    """An item as its headers describe it. It holds no pixels until `pieces` is run."""

    expansion: Expansion
    # The pieces, in order. None is a pause, where other work gets a turn or this work is cancelled.
    # It raises `mmhandoff.media.MispredictedError` if the file contradicts `expansion`.
    pieces: Generator[Piece | None, None, None]
    num_pieces: int
    piece_bytes: int  # the memory of the largest piece
    decoder_bytes: int  # the most that `pieces` holds beside the pieces that it has given
    # For an item that several encoders can share: only the pieces for a range of the grid's steps.
    # The range starts at a multiple of `steps_per_piece`, and stops at one or at the item's end.
    pieces_of: Callable[[range], Generator[Piece | None, None, None]] | None = None
    steps_per_piece: int = 1


# Yields None to pause, or a number to pause and reserve that many bytes of the pixel budget until
# planning ends.
Planning = Generator[int | None, None, Plan]


@runtime_checkable
class PlansItems(Protocol):
    """An `Encoder` whose items are planned, decoded and batched. Its `prepare` is not called.

    `run_tower` has a thread of its own. Every other method may run on several at once.
    """

    batch_patches: int  # how many patches a batch needs to keep the device busy

    def plan(self, media: Media | FrameList, options: Options, exact: bool) -> Planning:
        """`exact` means that an earlier plan of this item proved wrong, so decode to make sure."""

    def run_tower(self, pieces: Sequence[Piece], into: Sequence[Array]) -> Sequence[Array]:
        """Write each piece's rows to its array in `into`, and return the arrays.

        Where the rows are also on a GPU, return `AlsoOnDevice` views of the arrays.
        """


@runtime_checkable
class HoldsPixels(Protocol):
    """An iterator from `Encoder.prepare` that knows how much memory it keeps until it has run."""

    held_bytes: int


@runtime_checkable
class WritesInPlace(Protocol):
    """An iterator from `Encoder.prepare` that can put all its rows in their slot itself."""

    def write_into(self, rows: Array) -> Array:
        """Called in place of iterating. It returns `rows`, or an `AlsoOnDevice` view of them."""


@runtime_checkable
class DeclaresSampling(Protocol):
    """An `Engine` that honours more of `Sampling` than 0.1.0 had. Its service refuses the rest."""

    sampling_features: Collection[str]  # among `core.features.OF_ENGINES`


@runtime_checkable
class DeclaresLayouts(Protocol):
    """An `Engine` that takes more kinds of handoff than 0.1.0 had. Its service refuses the rest."""

    layout_features: Collection[str]  # among `core.shapes.FEATURES`


@runtime_checkable
class DeviceRowSource(Protocol):
    """A `RowSource` whose rows may be on a GPU."""

    @property
    def is_on_device(self) -> bool:
        """If so, only `copy_to` gives the rows."""

    async def copy_to(self, window: Window, address: int) -> None:
        """Write the window's rows end to end, to device memory."""


@runtime_checkable
class ReadsDeviceRows(Protocol):
    """An `Engine` that can use a `DeviceRowSource`, and so may be served by CUDA IPC."""

    reads_device_rows: bool


@runtime_checkable
class TimedRowSource(Protocol):
    """A `RowSource` that can be told how long an engine's own worker waited for rows."""

    def credit_waits(self, waits: Mapping[str, float]) -> None:
        """Seconds under "vision" and "fetch". They count until the engine's generator is closed."""


@runtime_checkable
class FetchesInWorkers(Protocol):
    """The class of an `Engine` whose own workers fetch rows, and so need the service's settings."""

    def with_intake(self, backend: Backend, intake: IntakeSettings) -> Engine:
        """A class method, which is called in place of the constructor."""
