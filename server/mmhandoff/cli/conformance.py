"""`mmhandoff conformance`: the kit's cases, on this library or on a prefill service."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mmhandoff.cli.flags import HELP
from mmhandoff.cli.options import credentials
from mmhandoff.cli.terminal import failing_with
from mmhandoff.client import Client
from mmhandoff.conformance.cases import Outcome, run_on_library
from mmhandoff.diagnostics.conformance import run_on_service


def conformance(
    target: Annotated[
        str | None, typer.Option(help="A prefill service's address. Without it: this library.")
    ] = None,
    tls_ca: Annotated[Path | None, typer.Option(help="Reach it by TLS, trusting this CA.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate to show it.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help=HELP["tls_key"])] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="A file whose first line is its bearer token.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds per call.", min=0)] = 60.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run the conformance cases. Exits with 1 if one fails, and 2 if they cannot be run."""
    secrets = tls_ca, tls_cert, tls_key, token_file
    if any(secrets) and target is None:
        raise typer.BadParameter("TLS options and --token-file go with --target")
    with failing_with(2, as_json):
        if target is None:
            outcomes = list(run_on_library())
        else:
            with Client(prefill=target, **credentials(*secrets)) as client:
                outcomes = run_on_service(client, timeout)
    _report(outcomes, target, as_json)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise typer.Exit(1)


def _report(outcomes: list[Outcome], target: str | None, as_json: bool) -> None:
    tally = Counter[str](outcome.status for outcome in outcomes)
    counts = {status: tally[status] for status in ("passed", "failed", "skipped")}
    if as_json:
        print(json.dumps({"target": target, **counts, "cases": list(map(asdict, outcomes))}))
        return
    for status in ("skipped", "failed"):  # failures last, where the eye lands
        for outcome in (each for each in outcomes if each.status == status):
            model = "" if target else f" ({outcome.model})"
            print(f"{status:<8}{outcome.name}{model}: {' '.join(outcome.reason.split())}")
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{target or 'this library'}: {totals}")
