"""Services as child processes on loopback, for the length of one command."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from mmhandoff.cli.services import READY
from mmhandoff.cli.terminal import needing, progress_console
from mmhandoff.cli.variables import variable
from mmhandoff.core.errors import UnavailableError

_STOP_SECONDS = 10
# These describe services that are deployed, and would make the local ones unreachable, or
# take the deployed ones' ports.
_NOT_INHERITED = tuple(
    variable(name)
    for name in (
        "ADVERTISE",
        "ALLOW_ENCODER",
        "TLS_",
        "TOKEN_FILE",
        "ENCODER_TOKEN_FILE",
        "METRICS_LISTEN",
        "BULK_LISTEN",
    )
)


@contextmanager
def local_services(model: str, flags: Mapping[str, Sequence[str]]) -> Iterator[dict[str, str]]:
    """`flags` has a key for each service that is wanted, and so have the addresses."""
    with needing("transformers"):
        from mmhandoff.adapters.models.hub import model_folder
    # Downloaded here, so that there is one progress bar and one copy.
    common = ["--model", str(model_folder(model)), "--listen=127.0.0.1:0", "--drain-seconds=0"]
    console = progress_console()
    # Made first, since Rich imports it on demand and Python can drop a Ctrl-C during an import.
    spinner = console.status(f"starting {' and '.join(flags)}")
    began = time.monotonic()
    with ExitStack() as stack:
        children = {
            name: stack.enter_context(_child(name, [*common, *own])) for name, own in flags.items()
        }
        with spinner:
            console.print(f"Loading {model}")
            addresses = {name: _address(name, child) for name, child in children.items()}
        where = " and ".join(f"{name} on {address}" for name, address in addresses.items())
        console.print(f"{where.capitalize()}, ready in {time.monotonic() - began:.0f} s")
        yield addresses


@contextmanager
def _child(command: str, flags: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
    }
    if command == "encoder" and "MMHANDOFF_ENGINE" not in environment:  # --engine is prefill's
        environment.pop("MMHANDOFF_ENGINE_ARGS", None)
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with subprocess.Popen(
        [sys.executable, "-m", "mmhandoff.cli.child", command, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the parent, which then stops things in order
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            finally:
                process.kill()


def _address(name: str, process: subprocess.Popen[str]) -> str:
    last = ""
    for line in process.stdout or ():
        if line.startswith(READY):
            return line.removeprefix(READY).strip()
        last = line.strip()
    rule, separator, message = last.partition(": ")
    if separator and " " not in rule:
        raise UnavailableError(rule, message)
    status = process.wait()
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    raise UnavailableError("service.failed", f"the {name} service ended while starting ({how})")
