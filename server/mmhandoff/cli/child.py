"""A service that another command has started. It ends when its parent does, however that ends."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading

from mmhandoff.cli.main import main
from mmhandoff.cli.parser import ALREADY_WARNED
from mmhandoff.diagnostics.wording import one_line


def _follow_parent() -> None:
    while os.read(0, 1):  # a pipe that only the parent holds open
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    if not any(word.startswith("--log-format=") for word in sys.argv):
        logging.disable(logging.INFO)  # the parent shows progress, and reports errors for both
    main(on_error=lambda error: print(one_line(error), flush=True), obj=ALREADY_WARNED)
