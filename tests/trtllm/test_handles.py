"""What `Exports.reclaim` relies on, with torch's own shared memory and a real second process."""

import json
import subprocess
import sys

import pytest
import torch

from mmhandoff.adapters.trtllm.handles import Exports
from tests.support.services import ROOT
from tests.trtllm.stand_in.handles import LEDGER

WORKER = """
import json
from tests.trtllm.stand_in.handles import LEDGER, opened

LEDGER.opens += [0, 0]
kept = opened(json.loads(input()))[0]
print("opened", flush=True)
input()
print(kept.tolist())
"""


@pytest.mark.usefixtures("trt")
def test_reclaiming_frees_what_is_unopened_and_harms_no_worker_that_has_opened_it(caplog):
    exports = Exports()
    kept, dropped, _unopened = (exports.add(torch.arange(3)) for _ in range(3))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER], cwd=ROOT, **pipes) as worker:
        print(json.dumps([kept, dropped]), file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "opened\n"
        LEDGER.opens[dropped["export"]] = 1
        exports.reclaim()
        assert LEDGER.problems() == []
        assert worker.communicate("\n")[0] == "[0, 1, 2]\n"
    assert (worker.returncode, caplog.text) == (0, "")
