"""The oracle under the main environment's transformers, in a process of its own.

In the release that vLLM allows, what follows a Qwen2.5-VL video begins before the video's last
time step. The newer release, vLLM and the handoff all begin after it. The release that SGLang pins
also answers otherwise about a Qwen3-VL video.
"""

import json
import sys
from contextlib import contextmanager
from dataclasses import asdict
from subprocess import PIPE, Popen

from tests.support.oracle import Expected, Oracle
from tests.support.services import ROOT


@contextmanager
def asking(folder):
    """Gives a function like `Oracle.answer`."""
    command = [ROOT / ".venv/bin/python", "-m", __name__, folder]
    with Popen(command, stdin=PIPE, stdout=PIPE, cwd=ROOT, text=True) as process:

        def answer(request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return Expected(**json.loads(process.stdout.readline()))

        yield answer


def answers(folder, requests):
    with asking(folder) as answer:
        return list(map(answer, requests))


if __name__ == "__main__":
    oracle = Oracle(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(asdict(oracle.answer(json.loads(line)))), flush=True)
