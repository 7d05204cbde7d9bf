"""What a handoff holds, and what is wrong with it. Nothing here reveals a secret."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from mmhandoff.core import Handoff, InlineBytes, Lease, Span, TensorHandle, Violation, to_bytes
from mmhandoff.core.positions import implied_positions
from mmhandoff.core.rules import every_violation
from mmhandoff.core.shapes import NO_GRID
from mmhandoff.core.tensor import DTYPES, Array
from mmhandoff.diagnostics.prompt import LABELS, Prompt, Role, covered, stretches
from mmhandoff.diagnostics.wording import counted

ROLE_NAMES = ("text", "timestamp", "label", "marker", "image pad", "video pad", "audio pad")


def judge(prompt: Prompt) -> tuple[list[Violation], dict[str, str]]:
    """The broken rules, and the rules that could not be checked, each with the reason."""
    if prompt.handoff:
        return every_violation(prompt.handoff)
    return list(_faults_of_dump(prompt)), {}


def _faults_of_dump(prompt: Prompt) -> Iterator[Violation]:
    if prompt.positions is not None and (length := prompt.positions.shape[1]) != len(prompt.ids):
        message = f"positions cover {length} tokens but the prompt has {len(prompt.ids)}"
        yield Violation("mrope.length_mismatch", message, "positions")
    if prompt.roles is None or prompt.video_label is None:
        return
    label, side = ROLE_NAMES[prompt.video_label], "after" if prompt.label_follows else "before"
    unlabelled = _unlabelled_runs(prompt)
    for run in unlabelled:
        message = f"the video's run {run} has no {label} {side} it; was the prompt rebuilt?"
        yield Violation("timestamps.tokens_missing", message, f"token_ids[{run.offset}]")
    spelt = sum(role in LABELS for role, _ in stretches(prompt.roles))
    listed = sum(map(len, prompt.timestamps or []))
    if not unlabelled and prompt.timestamps and listed != spelt:
        found = f"spells {spelt}" if label == "timestamp" else f"has {counted(spelt, label)}"
        message = f"the dump lists {counted(listed, 'timestamp')} but its prompt {found}"
        yield Violation("groups.count_mismatch", message, "timestamps")


def _unlabelled_runs(prompt: Prompt) -> list[Span]:
    if prompt.roles is None or prompt.video_label is None:
        return []
    found = [each for each in stretches(prompt.roles) if each[0] != Role.MARKER]
    roles = [role for role, _ in found]
    neighbours = [*roles[1:], Role.TEXT] if prompt.label_follows else [Role.TEXT, *roles]
    return [
        span
        for (role, span), neighbour in zip(found, neighbours, strict=False)
        if role == Role.VIDEO and neighbour not in LABELS
    ]


def wrong_tokens(prompt: Prompt, faults: list[Violation]) -> Array:
    """A flag per token: its position is wrong, runs and pads disagree, or its label is missing."""
    handoff, length = prompt.handoff, len(prompt.ids)
    if prompt.roles is None:
        return np.zeros(length, np.bool_)
    if not handoff:
        return covered(_unlabelled_runs(prompt), length)
    if any(fault.rule == "mrope.position_mismatch" for fault in faults):
        implied, _ = implied_positions(handoff.model.format, handoff.items, length)
        return np.asarray((implied != prompt.positions).any(axis=0))
    return np.asarray(covered(prompt.runs or [], length) != (prompt.roles >= Role.IMAGE))


def record(prompt: Prompt, faults: list[Violation], unjudged: dict[str, str]) -> dict[str, Any]:
    """What `inspect --json` prints."""
    facts = {
        "file": prompt.name,
        "form": prompt.form,
        "valid": False if faults else True if prompt.handoff else None,
        "violations": [asdict(fault) for fault in faults],
        "not_checked": unjudged,
        "prompt_tokens": len(prompt.ids),
        "tokens": {name.replace(" ", "_"): n for name, n in token_counts(prompt).items()} or None,
        "runs": None if prompt.runs is None else [_pair(run) for run in prompt.runs],
        "mrope_delta": prompt.delta,
    }
    if not (handoff := prompt.handoff):
        return facts
    return facts | {
        "version": version_of(handoff),
        "required_features": handoff.version.required_features,
        "model": {"name": handoff.model.name, **handoff.model.facts()},
        "layout_bytes": layout_bytes(handoff),
        "extensions": {name: len(value) for name, value in handoff.extensions.items()},
        "items": [
            {
                "modality": item.modality,
                "grid": None if item.grid == NO_GRID else [item.grid.t, item.grid.h, item.grid.w],
                "gridless_rows": item.gridless_rows or None,
                "runs": [_pair(run) for run in item.runs],
                "timestamps": [group.timestamp for group in item.groups],
                "labels": [
                    _pair(span) for group in item.groups if (span := group.timestamp_tokens)
                ],
                "pruned": item.retention_mask is not None,
                "uncuttable": item.modality in handoff.model.format.uncuttable,
                "rows": {
                    "dtype": item.rows.dtype,
                    "shape": item.rows.shape,
                    "bytes": num_bytes(item.rows),
                    "place": place_of(item.rows),
                },
            }
            for item in handoff.items
        ],
    }


def token_counts(prompt: Prompt) -> dict[str, int]:
    if prompt.roles is None:
        return {}
    counts = np.bincount(prompt.roles, minlength=len(Role)).tolist()
    return dict(zip(ROLE_NAMES, counts, strict=True))


def version_of(handoff: Handoff) -> str:
    return f"{handoff.version.major}.{handoff.version.minor}"


def layout_bytes(handoff: Handoff) -> int:
    """The message, less its rows."""
    items = [replace(item, rows=replace(item.rows, source=None)) for item in handoff.items]
    return len(to_bytes(replace(handoff, items=tuple(items))))


def num_bytes(rows: TensorHandle) -> int | None:
    if isinstance(rows.source, InlineBytes):
        return len(rows.source.data)
    return rows.num_bytes if rows.dtype in DTYPES and len(rows.shape) == 2 else None


def place_of(rows: TensorHandle) -> str:
    if isinstance(rows.source, Lease):
        return f"leased from {rows.source.address}"
    return "inline" if rows.source else "nowhere"


def _pair(span: Span) -> list[int]:
    return [span.offset, span.length]
