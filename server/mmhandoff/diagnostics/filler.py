"""Text that is put before a question's media, to move it to where a chunk or a block ends."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Filler:
    length: int = 0  # in characters, each of which is meant to be a token
    alphabet: str = ""
    is_earlier_turn: bool = False

    def messages(self, content: Sequence[Any]) -> list[dict[str, Any]]:
        text = "".join(itertools.islice(itertools.cycle(self.alphabet), self.length))
        parts = [{"type": "text", "text": text}] * bool(text)
        if not (text and self.is_earlier_turn):
            return [{"role": "user", "content": [*parts, *content]}]
        return [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": [{"type": "text", "text": "OK"}]},
            {"role": "user", "content": list(content)},
        ]


NO_FILLER = Filler()
# Tried in turn. Some vocabularies join digits, and some templates put a turn's media first.
FILLERS = (Filler(0, "1234567890"), Filler(0, "1a"), Filler(0, "1a", is_earlier_turn=True))
