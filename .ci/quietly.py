"""Usage: quietly.py LABEL COMMAND...

Shows one line of progress in place of the command's output, which is printed only if it fails.
"""

import subprocess
import sys
import time


def main(label: str, *command: str) -> int:
    began = time.monotonic()
    print(label, end=" ", flush=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while True:
            try:
                output, _ = process.communicate(timeout=5)
                break
            except subprocess.TimeoutExpired:
                print(end=".", flush=True)
    print(" failed:" if process.returncode else f" {time.monotonic() - began:.0f} s", flush=True)
    if process.returncode:
        sys.stderr.buffer.write(output)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
