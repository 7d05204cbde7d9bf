"""`mmhandoff diff`: the first place at which two prompts differ."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from mmhandoff.cli.options import AsJson, option, refuse
from mmhandoff.cli.terminal import (
    BAD,
    FAULT,
    GOOD,
    TROUBLE,
    Page,
    failing_with,
    needing,
    print_json,
)
from mmhandoff.diagnostics.compare import DIFFERS, NOT_COMPARED, SAME, difference
from mmhandoff.diagnostics.prompt import read_prompt
from mmhandoff.diagnostics.vocabulary import Vocabulary
from mmhandoff.diagnostics.wording import counted, printable

_STYLES = {SAME: "green", DIFFERS: "red", NOT_COMPARED: "dim"}


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="What is expected: a handoff or a dump.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="What was found. Either may be -.")],
    model: Annotated[
        str | None, option(help="A hub name or a folder, whose tokenizer spells the tokens.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="By how much an element of a row may differ.", min=0)
    ] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Name the first token, run, timestamp, position or row at which two prompts differ."""
    refuse(
        (a == b == Path("-"), "only one side can be standard input"),
        (not math.isfinite(tolerance), "--tolerance must be finite"),
    )
    with failing_with(TROUBLE, as_json):
        sides = [read_prompt(a), read_prompt(b)]
        with needing("server"):
            vocabulary = Vocabulary(model) if model else None

    found = difference(sides[0], sides[1], tolerance, vocabulary)
    if as_json:
        aspects = {name: asdict(each) for name, each in found.findings.items()}
        summary = {"same": found.is_same, "verdict": found.verdict, "index": found.index}
        print_json(summary | found.sides | aspects)
    else:
        page = Page()
        page.line(found.verdict, GOOD if found.is_same else BAD)
        page.line()
        page.facts(row for each in found.sides.items() for row in _rows(*each, found.index))
        page.line()
        page.facts(
            (Text.assemble(f"{name:<12}", (each.status, _STYLES[each.status])), each.message)
            for name, each in found.findings.items()
        )
    if not found.is_same:
        raise typer.Exit(FAULT)


def _rows(label: str, side: dict[str, Any], index: int | None) -> list[tuple[str, str | Text]]:
    size = counted(side["prompt_tokens"], "token")
    rows: list[tuple[str, str | Text]] = [
        (label.upper(), f"{side['file']}: {size}, {side['form']}")
    ]
    if context := side.get("context"):
        before, after = printable(context["before"]), printable(context["after"]) or "(the end)"
        rows.append(("", Text.assemble((before, "dim"), (f" [{index}]> ", BAD), after)))
    return rows
