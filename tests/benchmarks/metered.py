"""Services whose metrics and CPU time are read, to show that a benchmark did what it claims."""

from collections import Counter
from contextlib import contextmanager
from subprocess import DEVNULL

from tests.benchmarks.fixed_cost_caller import cpu_ms
from tests.support import services


class Metered:
    def __init__(self, stack, start, *words, **options):
        """`start` is `services.service` or a rig's `process`. It is stopped with `stack`."""
        self._page = services.free_address()
        flag = f"--metrics-listen={self._page}"
        self._service = stack.enter_context(start(*words, flag, log=DEVNULL, **options))

    @property
    def address(self):
        return self._service.address

    def cpu_ms(self):
        return cpu_ms(self._service.process.pid)

    def counts(self):
        """By names such as "assists:done"."""
        found = services.scrape(self._page).items()
        named = ((name.removeprefix("mmhandoff_").partition("_total"), n) for name, n in found)
        return Counter({name + labels: n for (name, total, labels), n in named if total})


@contextmanager
def expecting(metered, rises):
    """Over the block, each named counter must rise by this much, summed over these services."""
    before = sum((each.counts() for each in metered), Counter())
    yield
    after = sum((each.counts() for each in metered), Counter())
    if (found := {name: after[name] - before[name] for name in rises}) != rises:
        raise RuntimeError(f"the counters rose by {found}, not {rises}")


def assists(number):
    return {"assists:done": number, "assists:failed": 0}
