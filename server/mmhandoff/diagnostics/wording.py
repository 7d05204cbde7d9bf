"""Counts, errors and strangers' strings, as text for a person."""

from __future__ import annotations

from mmhandoff.core import MMHandoffError


def one_line(error: MMHandoffError) -> str:
    return printable(" ".join(str(error).split()))


def printable(text: str) -> str:
    """A string from a file or a peer could hold a terminal's control codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
