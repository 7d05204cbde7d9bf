"""Numbers of bytes as people write them: 4GiB, 1.5GB, 512Mi or 65536."""

import re
from contextlib import suppress
from fractions import Fraction

import typer

_PREFIXES = "KMGT"
_SIZE = re.compile(r"([0-9]*\.?[0-9]+)\s*(?:([KMGT])(i?))?(B?)", re.IGNORECASE | re.ASCII)


def parse_size(given: str | int) -> int:
    with suppress(ValueError):
        return int(given)
    match = _SIZE.fullmatch(" ".join(str(given).split()))
    if not match or ("." in match[1] and not match[2]):
        raise typer.BadParameter(
            f"{given!r} is not a size; write whole bytes, or a size such as 512MiB or 1.5GB"
        )
    number, prefix, is_binary, says_bytes = match.groups("")
    prefix = prefix.upper()
    if prefix and not (is_binary or says_bytes):  # 4G is 4GB to Kubernetes, and 4GiB to Docker
        raise typer.BadParameter(
            f"{given!r} is ambiguous; write {number}{prefix}iB for powers of 1024, "
            f"or {number}{prefix}B for powers of 1000"
        )
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if is_binary else 1000) ** power)


def format_size(size: int) -> str:
    """In the largest binary unit that is exact."""
    for power in range(len(_PREFIXES), 0, -1):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power}{_PREFIXES[power - 1]}iB"
    return str(size)
