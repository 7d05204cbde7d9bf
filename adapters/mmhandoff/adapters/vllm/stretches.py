"""A leased item is given to vLLM as several inputs, since its scheduler can stop only between two.

Each input's identifier says which rows of which item it is. It is all that the scheduler sees.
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
        """None for inline rows and raw media."""
        match = _IDENTIFIER.fullmatch(identifier)
        return cls(match[1], range(int(match[2]), int(match[3]))) if match else None
