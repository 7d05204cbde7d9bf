"""The one rule behind every "did you mean": a hint mends a typo, and never changes a word.

Likeness of whole names will not do. `min_pixels` is very like `max_pixels`, and `top_n` like
`top_p`, and someone who follows such a hint gets another setting with no further error.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")  # of snake, kebab or camel case
_LONGEST_NAME = 100


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. It is empty unless just one name fits."""
    if len(name) > _LONGEST_NAME:  # a request's field can be megabytes long
        return ""
    typed = _words(name)
    near = {each for each in known if _is_misspelling(typed, _words(each))}
    return f"; did you mean {near.pop()!r}?" if len(near) == 1 else ""


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _is_misspelling(typed: list[str], meant: list[str]) -> bool:
    if "".join(typed) == "".join(meant):
        return True
    if len(typed) != len(meant):
        return False
    differing = [pair for pair in zip(typed, meant, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_typo(*differing[0], is_alone=len(meant) == 1)


def _is_typo(typed: str, word: str, is_alone: bool) -> bool:
    """The shorter a word, the likelier it is that a small change makes another word."""
    if len(word) < 3:
        return False
    if is_alone and len(word) < 6:  # "speed" is not "seed", nor "mode" "model"
        inner = range(1, len(word) - 1)
        dropped = [word[:at] + word[at + 1 :] for at in inner]
        doubled = [word[: at + 1] + word[at:] for at in range(len(word))]
        is_swap = sorted(typed) == sorted(word) and _is_within(1, typed, word)
        return is_swap or typed in (*dropped, *doubled, word + "s", word.removesuffix("s"))
    return _is_within(1 if len(word) < 9 else 2, typed, word)


def _is_within(edits: int, a: str, b: str) -> bool:
    """An edit adds, drops or replaces a letter, or swaps two neighbours."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if a == b or not edits:
        return a == b
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[:2][::-1]:
        rests.append((a[2:], b[2:]))
    return any(_is_within(edits - 1, *rest) for rest in rests)
