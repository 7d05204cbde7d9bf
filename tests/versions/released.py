"""Release 0.1.0's own code, from this repository's history."""

import os
import subprocess
import sys

import pytest

from tests.support.oracle import TOLERANCE
from tests.support.services import ROOT

RELEASE, FOLDERS = "8ef1fc1", ("proto", "client", "adapters", "server")
PYTHON = [sys.executable, "-P"]
# The command of whichever release is on the path.
COMMAND = [*PYTHON, "-c", "from mmhandoff.cli.main import main; main()"]


def unpack(tree):
    source = subprocess.check_output(["git", "archive", RELEASE, *FOLDERS], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tree], input=source, check=True)
    return tree


def importing(tree):
    return {"PYTHONPATH": os.pathsep.join(str(tree / name) for name in FOLDERS)}


def require_equal(token_ids, logprobs, expected):
    assert list(token_ids) == expected.token_ids
    assert logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
