"""A lead loses a peer. Under fire a caller may be refused, but here it must have its answer."""

import asyncio
import signal

from tests.soak.cases import led_by
from tests.support.oracle import differences
from tests.support.services import until_metric

_WATCHED = {
    "assists_done": "assists_total:done",
    "assists_failed": "assists_total:failed",
    "encodes": "calls_total:OK:Encode",
}
MADE_UP_FOR = {"assists_done": 1, "assists_failed": 1, "encodes": 1, "differences": []}


async def lose(how, lead, victim, addresses, client, case):
    """The victim is frozen first, so that its stretch is sure to be unfinished when it is lost."""
    body, expected = case
    before, process = lead.counts(), victim.service.process
    process.send_signal(signal.SIGSTOP)
    try:
        answering = asyncio.create_task(client.chat(led_by(lead.address, addresses, body)).result())
        if how == signal.SIGKILL:
            done = before[name := _WATCHED["assists_done"]]
            await until_metric(lead.page, name, lambda now: (now or 0) > done)
            process.kill()
        answer = await answering
    finally:
        process.send_signal(signal.SIGCONT)
    rise = lead.counts() - before
    found = {name: round(rise[metric]) for name, metric in _WATCHED.items()}
    return found | {"differences": differences(answer, expected)}
