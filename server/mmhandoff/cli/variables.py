"""The MMHANDOFF_* environment variables: their names, and those that nothing reads."""

import os
import re
from collections.abc import Iterator
from typing import Any

from mmhandoff.core.spelling import did_you_mean

_PREFIX = "MMHANDOFF_"
# Kubernetes sets these in every pod, for each Service whose name begins with mmhandoff.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP))"
)


def variable(setting: str) -> str:
    return _PREFIX + setting.upper()


def unknown_variables(root: Any) -> Iterator[str]:
    """A warning for each variable that no command reads. A value may be secret, so none is shown.

    One environment often serves several commands, so a variable of any of them is known.
    """
    known = set(_read_by(root))
    for name, value in sorted(os.environ.items()):
        is_ours = name.upper().startswith(_PREFIX)
        if is_ours and name not in known and not _SERVICE_LINK.match(f"{name}={value}"):
            yield f"the variable {name} is unknown and has no effect{did_you_mean(name, known)}"


def _read_by(command: Any) -> Iterator[str]:
    yield from (each.envvar for each in command.params if each.envvar)
    for child in getattr(command, "commands", {}).values():
        yield from _read_by(child)
