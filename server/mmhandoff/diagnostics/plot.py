"""Draws a prompt's runs and position axes for `inspect --plot`, with a close-up if it is long."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from mmhandoff.core import InvalidRequestError, Violation
from mmhandoff.core.shapes import frame_of
from mmhandoff.core.tensor import Array
from mmhandoff.diagnostics.prompt import LABELS, PADS, Prompt, Role, stretches
from mmhandoff.diagnostics.wording import counted, printable

_COLOURS = {
    Role.TEXT: "#c3c9d1",
    Role.TIMESTAMP: "#f0a422",
    Role.LABEL: "#f0a422",
    Role.MARKER: "#252b33",
    Role.IMAGE: "#2ba58a",
    Role.VIDEO: "#3f83d4",
    Role.AUDIO: "#9467c9",
}
_RED, _INK, _MUTED = "#d92b3a", "#252b33", "#68717d"
_STYLE: Any = {
    "font.size": 10,
    "text.color": _INK,
    "text.parse_math": False,  # names come from the file
    "axes.edgecolor": "#c3c9d1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "agg.path.chunksize": 10_000,
}
_FORMATS = (".png", ".svg", ".pdf")
_MOST_DOTS = 130  # a longer view is drawn as lines
_CLOSE_UP = (40, 110)  # the fewest and the most tokens
_MOST_STRETCHES = 4000


def draw(prompt: Prompt, is_wrong: Array, faults: Sequence[Violation], path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        message = f"cannot write {path}: a plot's name ends in one of {', '.join(_FORMATS)}"
        raise InvalidRequestError("file.unwritable", message)
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        try:
            picture(prompt, is_wrong, faults).savefig(path, dpi=130)
        except OSError as error:
            message = f"cannot write {path}: {error.strerror}"
            raise InvalidRequestError("file.unwritable", message) from None


def picture(prompt: Prompt, is_wrong: Array, faults: Sequence[Violation]) -> Figure:
    positions = np.empty((1, 0), np.int64) if prompt.positions is None else prompt.positions
    roles = np.zeros_like(prompt.ids) if prompt.roles is None else prompt.roles
    views = [range(max(len(roles), positions.shape[1], 1))]
    if len(views[0]) > _MOST_DOTS:
        views.append(_close_up(roles, positions, is_wrong, len(views[0])))
    names = (
        [f"{axis}\nposition" for axis in ("time", "height", "width")]
        if len(positions) == 3
        else ["position"]
    )

    figure = Figure(
        figsize=(12, 6.6 if len(names) == 3 else 4.4), layout=ConstrainedLayoutEngine(w_pad=0.12)
    )
    parts = figure.add_gridspec(2, height_ratios=[0.8, figure.get_figheight() - 0.8])
    head, body = figure.add_subfigure(parts[0]), figure.add_subfigure(parts[1])
    _heading(head, prompt, roles, is_wrong, faults)
    grid = body.subplots(
        1 + len(names),
        len(views),
        sharex="col",
        squeeze=False,
        height_ratios=[0.3, *[3 / max(len(names), 1.6)] * len(names)],
        width_ratios=[3, 2][: len(views)],
    )
    for view, (band, *panels) in zip(views, grid.T, strict=True):
        for panel in panels[1:]:
            panel.sharey(panels[0])
        _band(band, roles, is_wrong, view)
        _times(band, prompt, roles, view)
        for panel, axis in zip(panels, positions, strict=True):
            _axis(panel, axis, roles, is_wrong, view)
        panels[-1].set_xlim(view.start - 0.5, view.stop - 0.5)
        part = "" if view is views[0] else f", close up from {view.start:,} to {view[-1]:,}"
        panels[-1].set_xlabel(f"token index{part}", color=_MUTED)
        _whole_numbers(panels[-1].xaxis, 8 if view is views[0] else 6)
    for panel, name in zip(grid[:, 0], ["tokens", *names], strict=True):
        panel.set_ylabel(name, rotation=0, ha="right", va="center", weight="bold")
    body.align_ylabels()
    for view in views[1:]:  # where the close-up lies in the whole
        for panel in grid[1:, 0]:
            panel.axvspan(view.start, view[-1], fc="#252b331a", ec=_MUTED, lw=0.6, ls="--")
    return figure


def _close_up(roles: Array, positions: Array, is_wrong: Array, length: int) -> range:
    """The tokens around the first wrong one, or else where the first run starts or ends."""
    runs = [span for role, span in stretches(roles) if role >= Role.IMAGE]
    start = stop = runs[0].offset if runs else 0
    if is_wrong.any():
        start = stop = int(is_wrong.argmax())
    elif len(runs) > 1 and runs[1].offset - runs[0].stop < _CLOSE_UP[0]:
        start, stop = runs[0].stop, runs[1].offset
    wraps = np.flatnonzero(np.diff(positions[-1, stop : stop + _CLOSE_UP[1]]) < 0)
    row = int(wraps[0]) + 1 if wraps.size else 0
    size = int(np.clip(stop - start + 3 * row, *_CLOSE_UP))
    first = int(np.clip((start + stop - size) // 2, 0, length - size))
    return range(first, first + size)


def _heading(
    head: Any, prompt: Prompt, roles: Array, is_wrong: Array, faults: Sequence[Violation]
) -> None:
    facts = [counted(len(roles), "token")]
    if runs := prompt.runs:
        facts.append(f"{counted(sum(run.length for run in runs), 'row')}")
        facts[-1] += f" in {counted(len(runs), 'run')}"
    if (handoff := prompt.handoff) and (whole := handoff.model.format.uncuttable):
        count = sum(len(item.runs) for item in handoff.items if item.modality in whole)
        facts += [f"{count:,} uncuttable"] * bool(count)
    if prompt.delta:
        facts.append(f"delta {prompt.delta:,}")
    family = f"{prompt.handoff.model.family:.30}: " if prompt.handoff else ""
    head.text(0.01, 0.68, printable(family) + ", ".join(facts), size=14, weight="bold")
    if faults:
        others = len({fault.rule for fault in faults}) - 1
        verdict = f"{faults[0]!s:.130}" + f" (and {counted(others, 'more rule')})" * bool(others)
        head.text(0.01, 0.3, printable(verdict), color=_RED)
    elif prompt.handoff:
        head.text(0.01, 0.3, "No rule is broken.", color=_MUTED)
    key = [Patch(color=_COLOURS[role], label=role.name.lower()) for role in Role if role in roles]
    key += [Patch(color=_RED, label="wrong")] * bool(is_wrong.any())
    head.legend(
        handles=key,
        loc="upper right",
        ncols=4 if len(key) > 6 else 6,
        frameon=False,
        handlelength=1,
        columnspacing=1.1,
    )


def _band(band: Axes, roles: Array, is_wrong: Array, view: range) -> None:
    """In a long view what lies between runs is thinner than a pixel, so it is given an edge."""
    seen = stretches(roles[view.start : view.stop])
    seen = seen[:: 1 + len(seen) // _MOST_STRETCHES]
    edge = 0 if len(view) <= _MOST_DOTS else min(1.6, 200 / max(len(seen), 1))
    edged = LABELS if np.isin(roles, LABELS).any() else (Role.MARKER,)
    for role in (*PADS.values(), Role.MARKER, Role.TEXT, *LABELS):
        bars = [(view.start + span.offset - 0.5, span.length) for of, span in seen if of == role]
        width = edge * (role in (Role.TEXT, *edged))
        band.broken_barh(bars, (0, 1), color=_COLOURS[role], lw=width)
    if len(view) <= _MOST_DOTS:
        band.vlines(np.array(view) - 0.5, 0, 1, color="white", lw=0.7)
    wrong = [span for flag, span in stretches(is_wrong.astype(np.int64)) if flag]
    bars = [(span.offset - 0.5, span.length) for span in wrong[:_MOST_STRETCHES]]
    band.broken_barh(bars, (0, 0.4), color=_RED, lw=edge)
    band.set(ylim=(0, 1), yticks=[])
    band.tick_params(bottom=False)
    band.spines[:].set_visible(False)


def _times(band: Axes, prompt: Prompt, roles: Array, view: range) -> None:
    """Each frame group's time, above its start, as far as there is room."""
    if not (handoff := prompt.handoff):
        return
    free = float(view.start)
    for item in handoff.items:
        for group in item.groups if item.runs else ():
            frame = frame_of(group, handoff.model.format)
            at = frame.whole.offset if frame else item.runs[0].offset + group.rows.offset
            if free <= at < min(view.stop, len(roles)) and group.timestamp is not None:
                label = f"{group.timestamp:.1f}"[:8] + " s"
                band.annotate(
                    label, (at - 0.5, 1), (0, 3), textcoords="offset points", size=9, color=_MUTED
                ).set_in_layout(at < view.stop - len(view) / 12)
                free = at + len(view) / 13


def _axis(panel: Axes, values: Array, roles: Array, is_wrong: Array, view: range) -> None:
    index = np.arange(view.start, min(view.stop, len(values)))
    inside = index[index < len(roles)]
    # A position that has no token is wrong too.
    colours = np.tile(to_rgba(_RED), (len(index), 1))
    palette = np.array([to_rgba(_COLOURS[role]) for role in Role])
    palette[Role.TEXT] = to_rgba("#8d96a3")
    colours[: len(inside)] = np.where(is_wrong[inside, None], to_rgba(_RED), palette[roles[inside]])
    if len(view) <= _MOST_DOTS:
        panel.plot(index, values[index], color="#d5dae0", lw=1, zorder=1)
        panel.scatter(index, values[index], c=colours, s=min(46, 1100 / len(view) + 3), lw=0)
    else:
        panel.scatter(index, values[index], c=colours, s=4, lw=0, rasterized=True)
    if not len(values):
        panel.text(0.5, 0.5, "no positions", ha="center", color=_MUTED, transform=panel.transAxes)
    panel.margins(y=0.08)
    panel.grid(axis="y", color="#eef0f3")
    panel.set_axisbelow(True)
    _whole_numbers(panel.yaxis, 6)


def _whole_numbers(axis: Any, most: int) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
