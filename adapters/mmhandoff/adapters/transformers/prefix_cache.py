"""Keys and values of earlier prompts, found token by token, so that a hit may end anywhere."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_SEGMENT_TOKENS = 256  # the unit of eviction
_INDEX_BYTES_PER_TOKEN = 256  # a key, and a share of its segment's own size, rounded up


@dataclass(frozen=True)
class _Segment:
    keys: Sequence[bytes]
    states: list[torch.Tensor]
    num_bytes: int

    def num_shared(self, keys: Sequence[bytes]) -> int:
        """A key stands for all before it, so once two differ, all later ones do."""
        both = range(min(len(self.keys), len(keys)))
        return bisect_left(both, True, key=lambda at: self.keys[at] != keys[at])


class PrefixCache:
    """An LRU cache of states: tensors whose last axis but one runs along the prompt.

    `keys[i]` is a hash of the prompt up to and including token i. The cache is not thread-safe.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.num_bytes = 0
        self._segments: OrderedDict[bytes, _Segment] = OrderedDict()  # by first key, oldest first

    def find(self, keys: Sequence[bytes]) -> list[torch.Tensor]:
        """Copies of the states for the longest prefix that is held, or nothing."""
        spans = self._held(keys)
        self._touch([segment for segment, _ in spans])
        pieces = ([state[..., :size, :] for state in segment.states] for segment, size in spans)
        return [torch.cat(parts, dim=-2) for parts in zip(*pieces, strict=True)]

    def add(self, keys: Sequence[bytes], states: Sequence[torch.Tensor]) -> None:
        """Keep as long a prefix as fits, evicting other prompts from their ends."""
        spans = self._held(keys)
        chain = [segment for segment, _ in spans]
        self._touch(chain)
        token_bytes = _INDEX_BYTES_PER_TOKEN + sum(state[..., 0, :].nbytes for state in states)
        first = sum(size for _, size in spans)
        room = self._max_bytes - sum(segment.num_bytes for segment in chain)
        last = min(len(keys), first + room // token_bytes)
        while self.num_bytes + (last - first) * token_bytes > self._max_bytes:
            self.num_bytes -= self._segments.popitem(last=False)[1].num_bytes
        for start in range(first, last, _SEGMENT_TOKENS):
            stop = min(start + _SEGMENT_TOKENS, last)
            copies = [state[..., start:stop, :].clone() for state in states]
            segment = _Segment(keys[start:stop], copies, (stop - start) * token_bytes)
            self._segments[keys[start]] = segment
            self.num_bytes += segment.num_bytes
            chain.append(segment)
        self._touch(chain)

    def _held(self, keys: Sequence[bytes]) -> list[tuple[_Segment, int]]:
        """The segments that match `keys`, each with its number of matching tokens."""
        spans, start = [], 0
        while start < len(keys) and (segment := self._segments.get(keys[start])):
            size = segment.num_shared(keys[start : start + _SEGMENT_TOKENS])
            spans.append((segment, size))
            start += size
        return spans

    def _touch(self, chain: list[_Segment]) -> None:
        # Last to first, so that no segment is evicted before one that follows from it.
        for segment in reversed(chain):
            self._segments.move_to_end(segment.keys[0])
