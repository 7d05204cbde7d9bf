"""One view of a handoff or a dump, which holds whatever can be read of it, valid or not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from mmhandoff.core import Handoff, InlineBytes, Span, TensorHandle
from mmhandoff.core.tensor import DTYPES, POSITION_DTYPES, Array
from mmhandoff.diagnostics.dump import Integers, read_dump
from mmhandoff.diagnostics.files import malformed, name_of, read_stored


class Role(IntEnum):
    """What a token is. Pads come last, so `role >= Role.IMAGE` means a pad."""

    TEXT = 0  # or not known
    TIMESTAMP = 1
    LABEL = 2  # of a frame group, where the format does not promise that it is a time
    MARKER = 3
    IMAGE = 4
    VIDEO = 5
    AUDIO = 6


PADS = {"image": Role.IMAGE, "video": Role.VIDEO, "audio": Role.AUDIO}
LABELS = (Role.TIMESTAMP, Role.LABEL)


@dataclass(frozen=True)
class Prompt:
    ids: Integers
    positions: Integers | None  # [3, length] or [1, length], where the length may be wrong
    delta: int | None
    timestamps: list[list[float | None]] | None = None  # per video
    handoff: Handoff | None = None
    roles: Integers | None = None  # a Role per token. None: there is nothing to tell them by
    video_label: Role | None = None  # what a dump's model writes beside each run of a video
    label_follows: bool = False
    name: str = ""
    form: str = ""

    @property
    def runs(self) -> list[Span] | None:
        """The runs that a handoff declares, or that a dump's pads make."""
        if self.handoff:
            return [run for item in self.handoff.items for run in item.runs]
        if self.roles is None:
            return None
        return [span for role, span in stretches(self.roles) if role >= Role.IMAGE]

    def like(self, other: Prompt) -> Prompt:
        """This prompt with roles, if it has none, by the ids of `other`'s pads and markers."""
        if self.roles is not None or other.roles is None:
            return self
        roles = np.zeros_like(self.ids)
        for role in (Role.MARKER, *PADS.values()):
            roles[np.isin(self.ids, other.ids[other.roles == role])] = role
        return replace(self, roles=roles)


def read_prompt(path: Path) -> Prompt:
    form, content = read_stored(path)
    if isinstance(content, Handoff):
        return replace(prompt_of(content), name=name_of(path), form=form)
    try:
        dump = read_dump(content)
    except ValueError as error:
        raise malformed(path, str(error)) from None
    form += f" ({', '.join(dump.read) or 'a list of ids'}"
    form += f"; not read: {', '.join(dump.passed_over)})" if dump.passed_over else ")"
    times = None if dump.timestamps is None else [list[float | None](t) for t in dump.timestamps]
    return Prompt(dump.ids, dump.positions, dump.delta, times, name=name_of(path), form=form)


def prompt_of(handoff: Handoff) -> Prompt:
    ids, mrope = np.array(handoff.token_ids, np.int64), handoff.mrope
    positions, delta = None, None
    if mrope:
        sent, delta = inline_array(mrope.positions), mrope.delta
        if sent is not None and mrope.positions.dtype in POSITION_DTYPES and len(sent) == 3:
            positions = sent.astype(np.int64)
    elif handoff.model.position_scheme == "plain":
        positions, delta = np.arange(len(ids))[None], 0
    videos = [item for item in handoff.items if item.groups]
    times = [[group.timestamp for group in item.groups] for item in videos]
    return Prompt(ids, positions, delta, times, handoff, _roles(handoff, ids))


def inline_array(handle: TensorHandle) -> Array | None:
    """The matrix, if it is here and its bytes fit its description."""
    if not isinstance(handle.source, InlineBytes) or handle.dtype not in DTYPES:
        return None
    fits = len(handle.shape) == 2 and 0 < len(handle.source.data) == handle.num_bytes
    return handle.array() if fits else None


def _roles(handoff: Handoff, ids: Integers) -> Integers:
    """Pads and markers go by their ids, so that a broken handoff shows what its prompt holds."""
    prompt_format, roles = handoff.model.format, np.zeros_like(ids)
    for markers in (prompt_format.group_start_ids, prompt_format.group_end_ids):
        # Some are a phrase with an ordinary word in it, which is no marker elsewhere.
        is_marker = covered(occurrences(ids, markers), len(ids))
        roles[is_marker if prompt_format.frame_label else np.isin(ids, markers)] = Role.MARKER
    for item in handoff.items:
        roles[[at for at in item.special_token_offsets if at < len(ids)]] = Role.MARKER
    groups = [group for item in handoff.items for group in item.groups]
    spelt = covered(
        [group.timestamp_tokens for group in groups if group.timestamp_tokens], len(ids)
    )
    roles[spelt & (roles == Role.TEXT)] = (
        Role.LABEL if prompt_format.frame_label else Role.TIMESTAMP
    )
    pads = prompt_format.pad_ids
    for modality, pad in reversed(pads.items()):
        roles[ids == pad] = PADS[modality]
    # Where two kinds of pad share an id, only the runs tell them apart.
    for modality, pad in pads.items():
        runs = [run for item in handoff.items if item.modality == modality for run in item.runs]
        roles[covered(runs, len(ids)) & (ids == pad)] = PADS[modality]
    return roles


def occurrences(ids: Array, part: Array | Sequence[int]) -> list[Span]:
    starts = np.arange(len(ids) - len(part) + 1 if len(part) else 0)
    for step, token in enumerate(part):
        starts = starts[ids[starts + step] == token]
        if not starts.size:
            break
    return [Span(start, len(part)) for start in starts.tolist()]


def covered(spans: list[Span], length: int) -> Array:
    """A flag per token. The cost does not grow with spans that overlap or overrun."""
    edges = np.zeros(length + 1, np.int64)
    for span in spans:
        edges[min(span.offset, length)] += 1
        edges[min(span.stop, length)] -= 1
    return edges.cumsum()[:-1] > 0


def stretches(values: Array) -> list[tuple[int, Span]]:
    """Each value, with the stretch over which it repeats."""
    starts = np.flatnonzero(np.diff(values, prepend=values[:1] - 1))
    lengths = np.diff(starts, append=len(values))
    found = zip(values[starts].tolist(), starts.tolist(), lengths.tolist(), strict=True)
    return [(value, Span(start, length)) for value, start, length in found]
