"""`mmhandoff conformance`: the kit's cases, on this library or on a prefill service."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from mmhandoff.cli.options import AsJson, credentials, refuse
from mmhandoff.cli.setting_help import HELP
from mmhandoff.cli.terminal import FAULT, TROUBLE, failing_with
from mmhandoff.client import Client
from mmhandoff.conformance.cases import Outcome, run_on_library
from mmhandoff.diagnostics.conformance import run_on_service


def conformance(
    target: Annotated[
        str | None, Option(help="The prefill service to test, in place of this library.")
    ] = None,
    tls_ca: Annotated[Path | None, Option(help="Connect by TLS, and trust this CA.")] = None,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate to show the service.")] = None,
    tls_key: Annotated[Path | None, Option(help=HELP["tls_key"])] = None,
    token_file: Annotated[
        Path | None, Option(help="Send the service this file's first token.")
    ] = None,
    timeout: Annotated[float, Option(help="The time allowed for one call.", min=0)] = 60.0,
    as_json: AsJson = False,
) -> None:
    """Run the protocol's test cases on this library or on a service.

    It exits with 1 if a case fails, and with 2 if the cases cannot be run.

    Examples:
      mmhandoff conformance
      mmhandoff conformance --target 127.0.0.1:50052
    """
    secrets = tls_ca, tls_cert, tls_key, token_file
    refuse((any(secrets) and target is None, "TLS options and --token-file go with --target"))
    with failing_with(TROUBLE, as_json):
        if target is None:
            outcomes = list(run_on_library())
        else:
            with Client(prefill=target, **credentials(*secrets)) as client:
                outcomes = run_on_service(client, timeout)
    _report(outcomes, target, as_json)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise typer.Exit(FAULT)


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
