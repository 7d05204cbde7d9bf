"""The one table. Each process adds its rows to a file as it goes, so that a crash loses none."""

import json
import os
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.gpu import machine

FILE = "TESTED_ROWS"
PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


class Row(NamedTuple):
    name: str
    ran_on: str
    result: str
    note: str = ""


def add(row, path=None):
    if path := path or os.environ.get(FILE):
        with Path(path).open("a") as file:
            print(json.dumps(row), file=file)


def add_timed(name, seconds, baseline=None, uses_driver=False):
    """For a benchmark whose results were verified. `baseline` is a name and its seconds."""
    note = "no figure: the host stood in for the device"
    if machine.DEVICE == "cuda":
        middle, least, most = (each(seconds) * 1000 for each in (median, min, max))
        note = f"{middle:.2f} ms ({least:.2f} to {most:.2f})"
        if baseline:
            note += f", {median(seconds) / median(baseline[1]):.2f} x {baseline[0]}"
    add(Row(name, machine.ran_on(uses_driver), PASSED, note))


def read(path):
    return [Row(*json.loads(line)) for line in path.read_text().splitlines()]


def render(rows, heading):
    lines = [Row("What", "Ran on", "Result"), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    counts = (
        f"{sum(row.result == each for row in rows)} {each.lower()}"
        for each in (PASSED, FAILED, NOT_RUN)
    )
    return "\n".join(["", heading, "", *text, "", ", ".join(counts)])
