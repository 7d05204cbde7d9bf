"""Rules on where items lie in the prompt."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.errors import Violation
from mmhandoff.core.handoff import Handoff


def placement(handoff: Handoff, ids: NDArray[np.int64]) -> Iterator[Violation]:
    """Runs are in bounds, in order and disjoint, and cover the pads and nothing else."""
    if faults := list(_order(handoff)):
        yield from faults
        return
    pad_ids = handoff.model.format.pad_ids
    if any(item.modality not in pad_ids for item in handoff.items):
        return
    owed = np.full(len(ids), -1)  # the pad that the runs call for at each index
    for item in handoff.items:
        for run in item.runs:
            owed[run.offset : run.stop] = pad_ids[item.modality]
    in_run = owed >= 0
    if (wrong := (in_run & (ids != owed)).nonzero()[0]).size:
        index = wrong[0]
        message = f"token {index} lies in a run but has id {ids[index]}, not the pad {owed[index]}"
        yield Violation("runs.not_pad", message, f"token_ids[{index}]")
    is_pad = reduce(or_, [ids == pad for pad in pad_ids.values()])
    if (stray := (is_pad & ~in_run).nonzero()[0]).size:
        message = f"pad tokens that lie in no run: {stray.size}, the first at index {stray[0]}"
        yield Violation("runs.unowned_pad", message, f"token_ids[{stray[0]}]")


def _order(handoff: Handoff) -> Iterator[Violation]:
    num_tokens, cursor = len(handoff.token_ids), 0
    follows_uncuttable = False
    for index, item in enumerate(handoff.items):
        is_uncuttable = item.modality in handoff.model.format.uncuttable
        if not item.runs:
            yield Violation("runs.empty", f"items[{index}] has no runs", f"items[{index}].runs")
        for number, run in enumerate(item.runs):
            at = f"items[{index}].runs[{number}]"
            if run.length < 1:
                yield Violation("runs.empty", f"{at} has length {run.length}", at)
            elif run.offset < 0 or run.stop > num_tokens:
                message = f"{at} is {run} but the prompt has {num_tokens} tokens"
                yield Violation("runs.out_of_bounds", message, at)
            # Two runs of one item that touch are one run, wrongly split. Two uncuttable runs
            # that touch are one to the model, which would attend both ways across them.
            elif run.offset < cursor + bool(number or (is_uncuttable and follows_uncuttable)):
                message = f"{at} is {run} but the run before it ends at {cursor}"
                yield Violation("runs.unordered", message, at)
            else:
                cursor, follows_uncuttable = run.stop, is_uncuttable


def special_tokens(handoff: Handoff, ids: NDArray[np.int64]) -> Iterator[Violation]:
    pad_ids, previous = handoff.model.format.pad_ids.values(), -1
    for index, item in enumerate(handoff.items):
        for offset in item.special_token_offsets:
            if not previous < offset < len(ids) or ids[offset] in pad_ids:
                yield Violation(
                    "item.special_token_invalid",
                    f"items[{index}] has a special token at {offset}, which is a pad, or is not "
                    f"after {previous} and before {len(ids)}",
                    f"items[{index}].special_token_offsets",
                )
                return
            previous = offset
