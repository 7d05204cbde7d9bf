"""`make bench`. Name parts to run only those, as in `python -m tests.benchmarks checking`."""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from tests.benchmarks import chart, report
from tests.benchmarks.parts import PARTS, one_run
from tests.support.services import ROOT, UCX_ON_LOOPBACK


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--runs", type=int, default=1, help="whole runs, each in a new process")
    given = parser.parse_args()
    os.environ.update(UCX_ON_LOOPBACK)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        # One at a time, or a failure would be reported only after the next run.
        runs = [pool.submit(one_run, given.parts or PARTS).result() for _ in range(given.runs)]
    results = report.summarise(runs)
    (build := ROOT / "build").mkdir(exist_ok=True)
    (build / "bench.json").write_text(json.dumps(results, indent=2) + "\n")
    report.show(results)
    if "shm" in results["trusted_ms"]:
        chart.draw(results["trusted_ms"], build / "bench.png")


if __name__ == "__main__":
    main()
