"""What commands print. It is ASCII, wraps to any width, and means the same without colour."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mmhandoff.core import InvalidRequestError, MMHandoffError
from mmhandoff.diagnostics.wording import one_line, printable

# Exit statuses, as those of diff(1).
FAULT, TROUBLE = 1, 2
GOOD, BAD, UNSURE = "bold green", "bold red", "bold yellow"
_MAX_CHARACTERS = 1000

Cell = str | Text


class Page:
    """Cells fold and are never cut off, since that could hide a fault."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self.width = self._console.width

    def line(self, text: Cell = "", style: str = "") -> None:
        """Left for the terminal to wrap, so that a verdict stays one line for grep."""
        self._console.print(_text(text), style=style, soft_wrap=True)

    def facts(self, rows: Iterable[tuple[Cell, Cell]]) -> None:
        """Labels, and text that wraps beside them."""
        columns = Column(overflow="fold"), Column(overflow="fold")
        self._print(Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2)), rows)

    def table(self, heads: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        columns = [Column(head, justify="right", overflow="fold") for head in heads]
        columns[0].justify = columns[-1].justify = "left"
        self._print(Table(*columns, box=None, pad_edge=False, header_style="dim"), rows)

    def _print(self, table: Table, rows: Iterable[Sequence[Cell]]) -> None:
        for row in rows:
            table.add_row(*map(_text, row))
        self._console.print(table)


def _text(cell: Cell) -> Text:
    if isinstance(cell, Text):
        return cell
    return Text(printable(cell[:_MAX_CHARACTERS]) + "..." * (len(cell) > _MAX_CHARACTERS))


def progress_console() -> Console:
    return Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def print_json(record: object) -> None:
    print(json.dumps(_finite(record)))


def _finite(value: object) -> object:
    """JSON has no NaN, and an invalid handoff may."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def show_error(error: MMHandoffError, as_json: bool = False) -> None:
    if as_json:
        record = {"code": error.code, "rule": error.rule, "message": error.message}
        print(json.dumps({"error": record}), flush=True)
    else:
        print(f"mmhandoff: {one_line(error)}", file=sys.stderr)


@contextmanager
def failing_with(status: int, as_json: bool) -> Iterator[None]:
    try:
        yield
    except MMHandoffError as error:
        show_error(error, as_json)
        raise typer.Exit(status) from None


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """The base install has no server. A command imports what an extra brings under this."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this command needs {error.name}; install mmhandoff[{extra}]"
        raise InvalidRequestError("extra.missing", message) from None
