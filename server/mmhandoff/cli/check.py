"""`mmhandoff check`: the split path against the whole model in one process."""

import math
import os
import tempfile
from collections import defaultdict
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from mmhandoff.cli.options import (
    DEFAULT_MODEL,
    AsJson,
    Question,
    Services,
    option,
    refuse,
)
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
    progress_console,
)
from mmhandoff.client import Client
from mmhandoff.core import InvalidRequestError
from mmhandoff.diagnostics.compare import SAME
from mmhandoff.diagnostics.parity import (
    FAILED,
    INCONCLUSIVE,
    LAYOUT,
    NOT_EXERCISED,
    PASSED,
    Report,
    check_parity,
)
from mmhandoff.diagnostics.wording import counted
from mmhandoff.rpc.address import is_local, named_host

_QUESTION = "Describe what you see, in order."
_SAMPLE_FRAMES = 4
_CHUNK_TOKENS = 64  # small, so that even a short prompt is cut several times
_STYLES = {PASSED: GOOD, FAILED: BAD, NOT_EXERCISED: UNSURE, INCONCLUSIVE: UNSURE}


def check(
    *,
    asked: Question,
    tolerance: Annotated[
        float | None,
        option(
            help="The largest log-prob difference allowed. The default depends on the dtype.", min=0
        ),
    ] = None,
    as_json: AsJson = False,
    services: Services,
) -> None:
    """Compare the two services with the model in one process, over chunk cuts and prefix hits.

    With addresses, --device is the reference's, and --chunk-tokens says what prefill runs with.
    Each --prefill is checked in turn.
    """
    refuse(
        (services.are_running and not services.model, "give --model, for the reference"),
        (not math.isfinite(tolerance or 0), "--tolerance must be finite"),
    )
    replace(services, device=None, chunk_tokens=None).vet("encoder", "prefill")
    if not (services.are_running or services.chunk_tokens or os.getenv("MMHANDOFF_CHUNK_TOKENS")):
        services = replace(services, chunk_tokens=_CHUNK_TOKENS)
    with failing_with(TROUBLE, as_json):
        with needing("transformers"):  # now, and not once the services have started
            if not find_spec("transformers"):
                raise ModuleNotFoundError(name="transformers")
            body = _body(asked)
        reports = {}
        with services.reached("encoder", "prefill") as connection:
            for address in dict.fromkeys(services.prefill or [connection["prefill"]]):
                connection["prefill"] = _one_service(address)
                with Client(**connection) as client:
                    reports[address] = _run(client, services, body, tolerance)

    _show_all(reports, as_json)
    if (verdicts := {report.verdict for report in reports.values()}) != {PASSED}:
        raise typer.Exit(FAULT if FAILED in verdicts else TROUBLE)


def _one_service(address: str) -> str:
    """A prefix hit needs the service that was primed. Left to gRPC, a name is one connection."""
    return f"dns:///{address}" if named_host(address) and not is_local(address) else address


def _body(asked: Question) -> dict[str, Any]:
    asked = replace(asked, question=asked.question or _QUESTION)
    if asked.has_media:
        body = asked.body()
        if any(isinstance(part[part["type"]], str) for part in body["messages"][0]["content"][:-1]):
            message = "the reference fetches no URL; download the file, and give its name"
            raise InvalidRequestError("reference.unsupported", message)
        return body
    from mmhandoff.diagnostics import sample_clip

    if not asked.has_media_or_options:
        asked = replace(asked, num_frames=_SAMPLE_FRAMES)
    with tempfile.TemporaryDirectory() as folder:
        sample_clip.draw(clip := Path(folder, "sample.mp4"))
        return replace(asked, video=[str(clip)]).body()


def _run(
    client: Client, services: Services, body: dict[str, Any], tolerance: float | None
) -> Report:
    client.encoder_info(timeout=services.timeout)  # an absent service is trouble, not a fault
    prefill = client.prefill_info(timeout=services.timeout)
    chunk_tokens = prefill.info.limits.get("chunk_tokens") or services.chunk_tokens
    refuse(
        (
            services.chunk_tokens not in (None, chunk_tokens),
            f"the prefill service says that it runs with --chunk-tokens {chunk_tokens}",
        )
    )
    console = progress_console()
    console.print(f"Loading the reference, in {prefill.info.model.dtype}")
    with needing("transformers"), console.status("loading") as status:
        return check_parity(
            client,
            prefill,
            body,
            model=services.model or DEFAULT_MODEL,
            device=services.device or "auto",
            tolerance=tolerance,
            chunk_tokens=chunk_tokens,
            timeout=services.timeout,
            on_progress=lambda done: status.update(f"compared {counted(done, 'case')}"),
        )


def _show_all(reports: dict[str, Report], as_json: bool) -> None:
    for index, (address, report) in enumerate(reports.items()):
        which = {"prefill": address} if len(reports) > 1 else {}
        if as_json:
            print_json(which | asdict(report))
            continue
        if which:
            Page().line("\n" * bool(index) + f"Prefill at {address}", "bold")
        _show(report)


def _show(report: Report) -> None:
    page, verdict, outcomes = Page(), report.verdict, report.cases
    chunks = f"chunks of {report.chunk_tokens or 'unknown size'}"
    page.line(f"{report.model} on {report.engine}, {report.dtype}, {chunks}", "bold")
    page.line()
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
    page.table(["case", "at", *LAYOUT.values(), "log-prob", "result"], rows)

    cases = defaultdict(list)
    for each in outcomes:
        for note in each.notes:
            cases[note].append(each.case)
    notes = [f"{_which(names)}: {note}" for note, names in cases.items()]
    notes += [f"Decoding was not checked: {note}" for note in report.notes]
    if report.dtype != "float32":
        notes.append(f"Rounding in {report.dtype} can hide a small fault that float32 shows")
    if notes:
        page.line()
        page.facts(("-", note) for note in notes)
    results = [each.result for each in outcomes]
    counts = [f"{results.count(r)} {r}" for r in (FAILED, PASSED, NOT_EXERCISED) if r in results]
    page.line()
    page.line(
        f"{verdict.capitalize()}: {', '.join(counts)}; "
        f"log-probs may differ by {report.tolerance:.1e}",
        _STYLES[verdict],
    )


def _agreement(status: str | None) -> Text:
    return Text(status or "") if status in (None, SAME) else Text("WRONG", BAD)


def _which(cases: list[str]) -> str:
    others = f" and {counted(len(cases) - 1, 'more case')}" * (len(cases) > 1)
    return cases[0].capitalize() + others
