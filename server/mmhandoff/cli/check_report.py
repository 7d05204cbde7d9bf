"""What `mmhandoff check` found, as JSON or as tables for a person."""

from collections import defaultdict
from dataclasses import asdict

from rich.text import Text

from mmhandoff.cli.terminal import BAD, GOOD, UNSURE, Page, print_json
from mmhandoff.diagnostics.cases import FAILED, LAYOUT, NOT_EXERCISED, PASSED, Outcome
from mmhandoff.diagnostics.compare import SAME
from mmhandoff.diagnostics.parity import INCONCLUSIVE, Report
from mmhandoff.diagnostics.wording import counted

_STYLES = {PASSED: GOOD, FAILED: BAD, NOT_EXERCISED: UNSURE, INCONCLUSIVE: UNSURE}


def show_all(reports: dict[str, Report], as_json: bool) -> None:
    for index, (address, report) in enumerate(reports.items()):
        which = {"prefill": address} if len(reports) > 1 else {}
        if as_json:
            print_json(which | asdict(report))
            continue
        if which:
            Page().line("\n" * bool(index) + f"Prefill at {address}", "bold")
        _show(report)


def _show(report: Report) -> None:
    page, verdict = Page(), report.verdict
    chunks = f"chunks of {report.chunk_tokens or 'unknown size'}"
    page.line(f"{report.model} on {report.engine}, {report.dtype}, {chunks}", "bold")
    questions = defaultdict(list)
    for each in report.cases:
        questions[", ".join(each.media)].append(each)
    for media, outcomes in questions.items():
        page.line()
        _show_cases(page, f"case, on {media}", outcomes)

    notes = [f"Decoding was not checked: {note}" for note in report.notes]
    if report.dtype != "float32":
        notes.append(f"Rounding in {report.dtype} can hide a small fault that float32 shows")
    _show_notes(page, notes)
    results = [each.result for each in report.cases]
    counts = [f"{results.count(r)} {r}" for r in (FAILED, PASSED, NOT_EXERCISED) if r in results]
    page.line()
    page.line(
        f"{verdict.capitalize()}: {', '.join(counts)}; "
        f"log-probs may differ by {report.tolerance:.1e}",
        _STYLES[verdict],
    )
    if report.allow_flag:
        page.line(
            f"The type {report.model_type} is not listed. This checkpoint is proved for "
            f"{' and '.join(report.proved)}. To serve it, give both services {report.allow_flag}"
        )
    if report.allow_flag and report.not_proved:
        kinds = " and ".join(report.not_proved)
        page.line(f"Not proved: {kinds}. Send none until a check with it has passed.", UNSURE)


def _show_cases(page: Page, heading: str, outcomes: list[Outcome]) -> None:
    rows: list[list[str | Text]] = [
        [
            each.case,
            "" if each.index is None else f"{each.index:,}",
            *(_agreement(each.layout.get(name)) for name in LAYOUT.values()),
            "" if each.logprob_gap is None else f"{each.logprob_gap:.1e}",
            Text(each.result, _STYLES[each.result]),
        ]
        for each in outcomes
    ]
    page.table([heading, "at", *LAYOUT.values(), "log-prob", "result"], rows)
    cases = defaultdict(list)
    for each in outcomes:
        for note in each.notes:
            cases[note].append(each.case)
    _show_notes(page, [f"{_which(names)}: {note}" for note, names in cases.items()])


def _show_notes(page: Page, notes: list[str]) -> None:
    if notes:
        page.line()
        page.facts(("-", note) for note in notes)


def _agreement(status: str | None) -> Text:
    return Text(status or "") if status in (None, SAME) else Text("WRONG", BAD)


def _which(cases: list[str]) -> str:
    others = f" and {counted(len(cases) - 1, 'more case')}" * (len(cases) > 1)
    return cases[0].capitalize() + others
