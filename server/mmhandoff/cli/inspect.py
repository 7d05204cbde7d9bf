"""`mmhandoff inspect`: what a handoff holds, and what is wrong with it. It shows no secret."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.text import Text
from typer import Option

from mmhandoff.cli.options import AsJson
from mmhandoff.cli.report import describe_runs
from mmhandoff.cli.terminal import (
    BAD,
    FAULT,
    GOOD,
    TROUBLE,
    UNSURE,
    Page,
    failing_with,
    needing,
    print_json,
)
from mmhandoff.core import Handoff, Violation, shapes
from mmhandoff.core.tensor import Array
from mmhandoff.diagnostics import inspection
from mmhandoff.diagnostics.prompt import Prompt, Role, read_prompt, stretches
from mmhandoff.diagnostics.vocabulary import Vocabulary
from mmhandoff.diagnostics.wording import counted

_MAX_ITEMS, _MAX_RUNS, _MAX_TIMES, _MAX_PER_RULE = 12, 8, 24, 3

_WRONG = len(Role)
_LETTERS = {
    Role.TEXT: (".", "dim"),
    Role.TIMESTAMP: ("t", "yellow"),
    Role.LABEL: ("l", "yellow"),
    Role.MARKER: ("|", "bold"),
    Role.IMAGE: ("I", "black on green"),
    Role.VIDEO: ("V", "black on cyan"),
    Role.AUDIO: ("A", "black on magenta"),
    _WRONG: ("!", "bold white on red"),
}
_LONGEST_IN_FULL = 12
_HEAD_LINES, _TAIL_LINES = 8, 2


def inspect(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A handoff, or a JSON dump from an engine; - for stdin."
        ),
    ],
    plot: Annotated[
        Path | None, Option(help="Draw the runs and the positions in this PNG, SVG or PDF file.")
    ] = None,
    model: Annotated[
        str | None, Option(help="Find the media tokens in a dump, with this model's tokenizer.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a handoff holds, and every rule that it breaks.

    It exits with 1 if a rule is broken, and with 2 if the file cannot be read.

    Examples:
      mmhandoff inspect clip.safetensors
      mmhandoff inspect clip.safetensors --plot clip.png
    """
    with failing_with(TROUBLE, as_json):
        prompt = read_prompt(file)
        if model:
            with needing("server"):
                prompt = Vocabulary(model).label(prompt)
        faults, unjudged = inspection.judge(prompt)
        is_wrong = inspection.wrong_tokens(prompt, faults)
        if plot:
            with needing("plot"):
                from mmhandoff.diagnostics.plot import draw
            draw(prompt, is_wrong, faults, plot)
    if as_json:
        print_json(inspection.record(prompt, faults, unjudged))
    else:
        page = Page()
        _show_prompt(page, prompt, is_wrong)
        if prompt.handoff:
            _show_items(page, prompt.handoff)
        _show_rules(page, faults, unjudged, is_dump=not prompt.handoff)
    if faults:
        raise typer.Exit(FAULT)


def _show_prompt(page: Page, prompt: Prompt, is_wrong: Array) -> None:
    page.line(f"{prompt.name}: {prompt.form}", "bold")
    counts = ", ".join(f"{n:,} {name}" for name, n in inspection.token_counts(prompt).items() if n)
    positions = "none that can be read"
    if prompt.positions is not None and prompt.positions.size:
        axes, length = prompt.positions.shape
        positions = f"{'mRoPE' if axes == 3 else 'plain'}, for {counted(length, 'token')}"
        positions += f", up to {prompt.positions.max():,}"
        if axes == 3:
            positions += ", no delta" if prompt.delta is None else f", delta {prompt.delta:,}"
    facts = [
        ("prompt", counted(len(prompt.ids), "token") + f": {counts}" * bool(counts)),
        ("positions", positions),
    ]
    if handoff := prompt.handoff:
        model, required = handoff.model, handoff.version.required_features
        levels = f" and {counted(model.deepstack_levels, 'deepstack level')}"
        rows = f"{model.dtype} rows of {model.hidden_size:,}{levels * bool(model.deepstack_levels)}"
        row_bytes = sum(inspection.num_bytes(item.rows) or 0 for item in handoff.items)
        size = (
            f"{decimal(inspection.layout_bytes(handoff))} of layout, {decimal(row_bytes)} of rows"
        )
        facts = [
            ("model", f"{model.name or 'unnamed'} ({model.family or 'no family'}), {rows}"),
            *facts,
            ("size", size),
            (
                "protocol",
                inspection.version_of(handoff) + ", with a cache salt" * bool(handoff.cache_salt),
            ),
            *[("requires", ", ".join(required))] * bool(required),
            *[("extensions", ", ".join(sorted(handoff.extensions)))] * bool(handoff.extensions),
        ]
    page.facts(facts)
    if prompt.roles is not None and len(prompt.ids):
        page.line()
        for line in _strip(prompt.roles, is_wrong, page.width):
            page.line(line)
        page.facts([("key", _key(prompt.roles, is_wrong))])


def _show_items(page: Page, handoff: Handoff) -> None:
    items, prompt_format = handoff.items, handoff.model.format
    for number, item in enumerate(items[:_MAX_ITEMS]):
        page.line()
        pruned = ", pruned" * (item.retention_mask is not None)
        page.line(f"Item {number}: {item.modality}, {describe_runs(item)}{pruned}", "bold")
        size = "" if (count := inspection.num_bytes(item.rows)) is None else f"{decimal(count)}, "
        shape = f"{item.rows.dtype} {list(item.rows.shape)}"
        facts = [
            ("rows", f"{shape}, {size}{inspection.place_of(item.rows)}"),
            ("runs", " ".join(_abridged([str(run).replace(" ", "") for run in item.runs]))),
        ]
        if item.groups:
            times = [
                "none" if g.timestamp is None else f"{round(g.timestamp, 3):g}" for g in item.groups
            ]
            facts.append(("seconds", " ".join(_abridged(times, _MAX_TIMES))))
        if item.groups and (side := prompt_format.frame_label):
            facts.append(("labels", side if side == "none" else f"{side} each frame group"))
        if item.retention_mask is not None and prompt_format.spatial_merge_size > 0:
            kept = int.from_bytes(item.retention_mask, "little").bit_count()
            facts.append(("kept", f"{kept:,} of {shapes.num_cells(item, prompt_format):,} rows"))
        if item.modality in prompt_format.uncuttable:
            facts.append(("cuts", "none inside a run, where the model attends both ways"))
        if any(group.time_offset for group in item.groups):
            offsets = [str(group.time_offset) for group in item.groups]
            facts.append(("time axis", " ".join(_abridged(offsets, _MAX_TIMES))))
        page.facts(facts)
    if len(items) > _MAX_ITEMS:
        page.line()
        page.line(f"{counted(len(items) - _MAX_ITEMS, 'more item')}; --json has them all")


def _show_rules(
    page: Page, faults: list[Violation], unjudged: dict[str, str], is_dump: bool
) -> None:
    page.line()
    counts = Counter(fault.rule for fault in faults)
    if faults:
        page.line(f"Invalid: {counted(len(counts), 'rule')} broken", BAD)
    elif is_dump:
        page.line("A dump has too little for the rules. Compare it with `mmhandoff diff`.", UNSURE)
    else:
        page.line("Valid: no rule is broken", GOOD)
    rows: list[tuple[str | Text, str]] = []
    for rule, count in counts.items():
        messages = [fault.message for fault in faults if fault.rule == rule][:_MAX_PER_RULE]
        messages += [f"and {count - _MAX_PER_RULE:,} more"] * (count > _MAX_PER_RULE)
        rows += [(Text("" if at else rule, "red"), each) for at, each in enumerate(messages)]
    for rule in dict.fromkeys(unjudged.values()):
        subjects = ", ".join(each for each in unjudged if unjudged[each] == rule)
        rows.append((Text("not checked", "yellow"), f"{subjects}, because of {rule}"))
    page.facts(rows)


def _abridged(words: list[str], most: int = _MAX_RUNS) -> list[str]:
    return [*words[: most - 2], "...", words[-1]] if len(words) > most else words or ["none"]


def _strip(roles: Array, is_wrong: Array, width: int) -> list[Text]:
    """A letter per token, or a count for many. A line begins with its first token's index."""
    shown = roles.copy()
    shown[is_wrong] = _WRONG
    margin = len(f"{len(roles)}") + 2
    lines: list[list[tuple[str, str]]] = []
    room = 0
    for role, span in stretches(shown):
        letter, style = _LETTERS[role]
        word = (
            letter * span.length if span.length <= _LONGEST_IN_FULL else f"{letter}*{span.length}"
        )
        if len(word) > room:
            lines.append([(f"{span.offset:>{margin}}  ", "dim")])
            room = width - margin - 2
        lines[-1].append((word, style))
        room -= len(word)
    if (hidden := len(lines) - _HEAD_LINES - _TAIL_LINES) > 1:
        lines[_HEAD_LINES:-_TAIL_LINES] = [[(f"{'':>{margin}}  ({hidden:,} more lines)", "dim")]]
    return [Text.assemble(*line) for line in lines]


def _key(roles: Array, is_wrong: Array) -> Text:
    present = {*roles[~is_wrong].tolist(), *[_WRONG] * bool(is_wrong.any())}
    names = [*inspection.ROLE_NAMES, "wrong"]
    entries = [
        Text.assemble((letter, style), f" {names[role]}")
        for role, (letter, style) in _LETTERS.items()
        if role in present
    ]
    return Text("  ").join([*entries, Text("*N repeats", "dim")])
