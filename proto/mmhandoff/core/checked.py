"""`check`, and the checked handoff that it returns, which alone can be sliced into windows."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core import keys
from mmhandoff.core.errors import InvalidHandoffError, InvalidRequestError, LimitExceededError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.rules import violations
from mmhandoff.core.window import Placement, Window

_PASSED = object()


class _Run(NamedTuple):
    offset: int
    stop: int
    item: int
    first_row: int


def check(
    handoff: Handoff,
    *,
    model: ModelIdentity | None = None,
    compatible_digests: Collection[str] = (),
    limits: Limits | None = None,
) -> CheckedHandoff:
    """Run every rule on `handoff`, and return it in a form that can be sliced.

    `model` is the receiver's own model, which the handoff's must match. Without it, the handoff is
    checked only against the model that it declares. A vision, tokenizer or processor digest in
    `compatible_digests` is accepted in place of the receiver's. `limits` defaults to `Limits()`.

    Raises `LimitExceededError` for a `limit.*` rule, and `InvalidHandoffError` for any other.
    """
    found = violations(handoff, model=model, compatible_digests=compatible_digests, limits=limits)
    if found:
        first = found[0]
        kind = LimitExceededError if first.rule.startswith("limit.") else InvalidHandoffError
        raise kind(first.rule, first.message, first.field, found[1:])
    return CheckedHandoff(handoff, _PASSED)


class CheckedHandoff:
    """A handoff that has passed `check`. It never changes, so threads can share it."""

    def __init__(self, handoff: Handoff, _proof: object = None) -> None:
        if _proof is not _PASSED:
            raise TypeError("a CheckedHandoff comes only from check(handoff)")
        self._handoff = handoff
        self._ids = np.fromiter(handoff.token_ids, np.int64, len(handoff.token_ids))
        mrope = handoff.mrope
        self._positions = mrope.positions.array() if mrope else np.arange(len(self._ids))
        self._delta = (mrope and mrope.delta) or 0
        self._runs: list[_Run] = []
        self._uncuttable: list[_Run] = []
        for index, item in enumerate(handoff.items):
            first_row = 0
            for run in item.runs:
                self._runs.append(_Run(run.offset, run.stop, index, first_row))
                first_row += run.length
            if item.modality in handoff.model.format.uncuttable:
                self._uncuttable += self._runs[-len(item.runs) :]

    @property
    def handoff(self) -> Handoff:
        """The handoff that was checked."""
        return self._handoff

    @property
    def num_tokens(self) -> int:
        """The length of the prompt, pads included."""
        return len(self._ids)

    def nearest_cuts(self, index: int) -> tuple[int, int]:
        """The nearest indices, at or before `index` and at or after it, where a window may end.

        Both are `index`, unless it lies inside a run in which the model attends both ways, as Gemma
        does within an image. A window may begin wherever one may end.
        """
        number = bisect_right(self._uncuttable, index, key=_stop)
        if number < len(self._uncuttable) and (run := self._uncuttable[number]).offset < index:
            return run.offset, run.stop
        return index, index

    def window(self, start: int, stop: int, *, pad_to: int | None = None) -> Window:
        """The model's inputs for prompt tokens [start, stop), such as one chunk of prefill.

        `pad_to` fills the window up to that size with text tokens at position 0. The cost is
        proportional to the window's size, plus the logarithm of the number of runs.

        Raises `InvalidRequestError` if the range is outside the prompt, or if `nearest_cuts` does
        not allow one of its ends.
        """
        if not 0 <= start <= stop <= self.num_tokens:
            raise InvalidRequestError(
                "window.out_of_range",
                f"[{start}, {stop}) is not within a prompt of {self.num_tokens} tokens",
            )
        for index in (start, stop) if self._uncuttable else ():
            before, after = self.nearest_cuts(index)
            if before != after:
                raise InvalidRequestError(
                    "window.inside_run",
                    f"[{start}, {stop}) cuts a run within which the model attends both ways; in "
                    f"place of {index}, cut at {before} or {after}",
                )
        length = stop - start
        size = length if pad_to is None else pad_to
        if size < length:
            raise InvalidRequestError(
                "window.out_of_range", f"a window of {length} tokens cannot be padded to {size}"
            )
        # There are at most three pad ids, so one of these four is a text token.
        text_id = min({0, 1, 2, 3}.difference(self._handoff.model.format.pad_ids.values()))
        token_ids = np.full(size, text_id, np.int64)
        token_ids[:length] = self._ids[start:stop]
        positions = np.zeros((*self._positions.shape[:-1], size), np.int64)
        positions[..., :length] = self._positions[..., start:stop]
        media_mask = np.zeros(size, np.bool_)
        placements = self._placements(start, stop)
        for placement in placements:
            media_mask[placement.tokens] = True
        return Window(start, stop, token_ids, positions, media_mask, placements, self._handoff)

    def _placements(self, start: int, stop: int) -> tuple[Placement, ...]:
        placements = []
        for number in range(bisect_right(self._runs, start, key=_stop), len(self._runs)):
            run = self._runs[number]
            low, high = max(run.offset, start), min(run.stop, stop)
            if low >= high:
                break
            row = run.first_row + low - run.offset
            rows, tokens = slice(row, row + high - low), slice(low - start, high - start)
            placements.append(Placement(run.item, rows, tokens))
        return tuple(placements)

    def decode_positions(self, start: int, stop: int) -> NDArray[np.int64]:
        """The positions of generated tokens [start, stop), counted from the start of the prompt.

        `start` is at least `num_tokens`. The shape is that of `Window.positions`.
        """
        if not self.num_tokens <= start <= stop:
            raise InvalidRequestError(
                "window.out_of_range",
                f"[{start}, {stop}) is not past a prompt of {self.num_tokens} tokens",
            )
        positions = np.empty((*self._positions.shape[:-1], stop - start), np.int64)
        positions[...] = np.arange(start, stop) + self._delta
        return positions

    def block_keys(self, block_tokens: int) -> list[bytes]:
        """A prefix-cache key for each whole block. A key covers the prompt up to its block's end.

        A caller could have edited the content key of a leased item, so confirm that key with the
        encoder before looking these up, as the SDK's `fetch` and the prefill service do. Shorten a
        cache hit to the earlier of its `nearest_cuts`.
        """
        if block_tokens < 1:
            raise InvalidRequestError(
                "argument.invalid", f"block_tokens is {block_tokens} but must be at least 1"
            )
        return keys.block_keys(self._handoff, self.window(0, self.num_tokens), block_tokens)


def _stop(run: _Run) -> int:
    return run.stop
