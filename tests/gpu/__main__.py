"""`make test-gpu`: every CUDA test and benchmark, and one table. It installs nothing.

Without a GPU the same code runs on the CPU, with a stand-in for the driver, and gives no figures.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.gpu import machine, table
from tests.gpu.checkout import ROOT, environment_for, lacking
from tests.support.cuda import build_stand_in

# Each is stopped at this many seconds from the start, so that one which hangs leaves time for the
# next, and all end within eight minutes.
STEPS = {
    "tests": ("pytest -q -p asyncio -p timeout -p no:cacheprovider --timeout=150 tests/gpu", 300),
    "the transfer benchmark": ("tests.gpu.transfer", 390),
    "the batching benchmark": ("tests.gpu.batching", 465),
}


def run(words, environment, seconds):
    """Why it failed, or None. Whatever it started ends with it."""
    command = [sys.executable, "-m", *words.split()]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=sys.stderr, start_new_session=True
    ) as step:
        try:
            return f"it ended with {code}" if (code := step.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            return "it ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default, a GPU if there is")
    asked = parser.parse_args().device
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("test-gpu was stopped"))
    if needed := lacking():
        sys.exit("\n  ".join([f"test-gpu installs nothing, and {sys.executable} lacks:", *needed]))
    device, description = machine.choose(asked)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = environment_for(folder) | {table.FILE: str(rows := folder / "rows.jsonl")}
        environment[machine.VARIABLE] = device
        rows.touch()
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        for step, (words, ends) in STEPS.items():
            print(f"running {step}", file=sys.stderr, flush=True)
            driver = build_stand_in(folder) if device == "cpu" and step != "tests" else {}
            if reason := run(words, environment | driver, began + ends - time.monotonic()):
                table.add(table.Row(step, "", table.FAILED, reason), rows)
        found = table.read(rows)
    print(table.render(found, f"{description}, in {time.monotonic() - began:.0f} s"))
    sys.exit(any(row.result == table.FAILED for row in found))


if __name__ == "__main__":
    main()
