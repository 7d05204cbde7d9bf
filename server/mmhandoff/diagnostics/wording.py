"""Counts, errors and untrusted strings, as text for a person."""

from __future__ import annotations

from mmhandoff.core import Item, MMHandoffError
from mmhandoff.core.shapes import NO_GRID


def one_line(error: MMHandoffError) -> str:
    return printable(" ".join(str(error).split()))


def printable(text: str) -> str:
    """A string from a file or a peer could hold a terminal's control codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def size_of(item: Item) -> str:
    """Before pruning. A broken handoff may give both a grid and a count of rows, or neither."""
    sizes = [f"grid {item.grid}"] * (item.grid != NO_GRID)
    sizes += [counted(item.gridless_rows, "gridless row")] * bool(item.gridless_rows)
    return " and ".join(sizes) or "no grid"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
