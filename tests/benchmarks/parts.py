"""One whole run. Each part is a module whose `measure` gives figures by kind and name."""

import asyncio
import sys
import time
from collections import defaultdict
from importlib import import_module

PARTS = (
    *("transfer", "memory", "checking", "decode", "ttft"),
    *("load", "batching", "simulated_tower", "video_memory", "fixed_cost", "sidecar"),
    *("warm_turn", "two_encoders", "simulated_fleet", "lead_costs", "routing"),
)


def one_run(parts):
    async def measure():
        results = defaultdict(dict)
        for part in parts:
            print(f"{time.strftime('%X')} measuring {part}", file=sys.stderr)
            found = import_module(f"tests.benchmarks.{part}").measure()
            for kind, figures in (await found if asyncio.iscoroutine(found) else found).items():
                results[kind] |= figures
        return dict(results)

    return asyncio.run(measure())
