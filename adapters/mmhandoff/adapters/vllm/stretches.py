"""A stretch is a range of one leased item's rows, which vLLM is given as an input of its own.

vLLM's scheduler can end a step between two inputs, so prefill can begin before a whole video has
arrived. The scheduler sees only an input's identifier, which therefore names the item and the rows.
"""

from __future__ import annotations

import re
from typing import NamedTuple

STRETCH_ROWS = 512  # fewer would make steps that leave a GPU idle

_IDENTIFIER = re.compile(r"leased:([0-9a-f]+):([0-9]{1,9}):([0-9]{1,9})")


class Stretch(NamedTuple):
    item: str  # its hash, in hexadecimal
    rows: range

    @property
    def identifier(self) -> str:
        return f"leased:{self.item}:{self.rows.start}:{self.rows.stop}"

    @classmethod
    def named(cls, identifier: str) -> Stretch | None:
        """Parses an identifier. None if it is not a stretch's, as for inline rows or raw media."""
        match = _IDENTIFIER.fullmatch(identifier)
        return cls(match[1], range(int(match[2]), int(match[3]))) if match else None
