"""What a service would be started with, and no model is loaded."""

import pytest

from mmhandoff.cli import services
from tests.tools.command import mmhandoff


def settings_of(*words, **variables):
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(services, "_serve", lambda _, settings: seen.append(settings))
        patch.setenv("OMP_WAIT_POLICY", "passive")  # or the encoder sets a variable for good
        for name, value in variables.items():
            patch.setenv(f"MMHANDOFF_{name}", value)
        done = mmhandoff(*words)
    assert (done.status, done.err) == (0, "")
    return seen[0]


def usage_error(*words):
    done = mmhandoff(*words)
    assert (done.status, done.out) == (2, "")
    [line] = [each for each in done.err.splitlines() if each.startswith("Error: ")]
    assert done.err.endswith(f"{line}\n")
    return line
