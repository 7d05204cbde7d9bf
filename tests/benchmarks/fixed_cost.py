"""CPU time of one small `chat`, across the SDK and both services, beside release 0.1.0's.

Each request has one new item of 16 KiB and an answer of 8 tokens, from the synthetic back ends.
Each release runs its own source and its own test support, in three processes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.support.services import ROOT

_RELEASE = "8ef1fc1"
_FOLDERS = ("proto", "client", "adapters", "server")
_ROUNDS, _REQUESTS = 5, 96
_WAYS = {
    "fixed_cost": {"callers": 1, "inline": False},
    "fixed_cost_16_callers": {"callers": 16, "inline": False},
    "fixed_cost_inline": {"callers": 1, "inline": True},
}


def _released(folder):
    archive = ["git", "archive", _RELEASE, *_FOLDERS, "tests/support"]
    source = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
    return Path(folder)


def _caller(tree):
    path = os.pathsep.join(str(tree / name) for name in (*_FOLDERS, "."))
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("fixed_cost_caller.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
    )


def _round(caller, way):
    print(json.dumps(way | {"requests": _REQUESTS}), file=caller.stdin, flush=True)
    if not (line := caller.stdout.readline()):
        raise RuntimeError(f"the caller ended with {caller.wait()}")
    return json.loads(line)


def measure():
    samples = defaultdict(list)
    with ExitStack() as stack:
        trees = {"": ROOT, "_0_1_0": _released(stack.enter_context(tempfile.TemporaryDirectory()))}
        callers = {suffix: stack.enter_context(_caller(tree)) for suffix, tree in trees.items()}
        for _ in range(1 + _ROUNDS):
            for name, way in _WAYS.items():
                for suffix, caller in callers.items():
                    spent = _round(caller, way)
                    samples[name + suffix].append(sum(spent.values()))
                    for process in spent if name == "fixed_cost" else ():
                        samples[f"{name}{suffix}_{process}"].append(spent[process])
    return {"median_ms": {name: statistics.median(each[1:]) for name, each in samples.items()}}
