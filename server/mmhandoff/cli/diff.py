"""`mmhandoff diff`: the first place at which two prompts differ."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text
from typer import Option

from mmhandoff.cli.options import AsJson, refuse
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
    a: Annotated[
        Path,
        typer.Argument(
            metavar="A", help="The expected prompt: a handoff, or a JSON dump from an engine."
        ),
    ],
    b: Annotated[
        Path,
        typer.Argument(
            metavar="B", help="The prompt to compare with A. Either may be - for stdin."
        ),
    ],
    model: Annotated[
        str | None, Option(help="Show tokens as text, with this model's tokenizer.")
    ] = None,
    tolerance: Annotated[
        float, Option(help="The largest difference allowed in an embedding's values.", min=0)
    ] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Name the first place at which two prompts differ.

    It compares tokens, media runs, timestamps, positions and embeddings. It exits with 1 if the
    prompts differ, and with 2 if a file cannot be read.

    Examples:
      mmhandoff diff clip.safetensors dump.json --model Qwen/Qwen3-VL-8B-Instruct
    """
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
