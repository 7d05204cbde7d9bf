"""A service process that can be struck and started again, and what can be measured of it."""

import asyncio
import signal
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil

from mmhandoff.core import UnavailableError
from tests.support.services import scrape, service

MIB = 1 << 20
LEASE_SECONDS = 10


class Member(ExitStack):
    def __init__(self, kind, model, shm, *flags):
        super().__init__()
        self.address, self.page = self._reserve_address(), self._reserve_address()
        self._log = self.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        # Small caches, so that they are full, and turning over, early in the run.
        if kind == "encoder":
            flags += (f"--cache-bytes={8 * MIB}", f"--lease-seconds={LEASE_SECONDS}")
            flags += ("--inline-bytes=8192", "--bulk-listen=127.0.0.1:0", "--max-requests=4")
        else:
            flags += (f"--prefix-cache-bytes={8 * MIB}", "--chunk-tokens=64")
        flags += (f"--listen={self.address}", f"--metrics-listen={self.page}", f"--shm-dir={shm}")
        flags += ("--device=cpu", "--drain-seconds=5", f"--max-held-bytes={32 * MIB}")
        self._start = lambda: service(kind, model, *flags, log=self._log)
        self.service = self._start()
        self.callback(lambda: self.service.__exit__())
        self._past_counts = Counter()  # of the processes before this one

    def _reserve_address(self):
        """Bound but not listening, so that nobody is given the port while the service is down."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    async def ready(self):
        try:
            await asyncio.to_thread(lambda: self.service.address)
        except AssertionError:
            self._log.seek(0)
            raise RuntimeError(f"a service did not start:\n{self._log.read()[-4000:]}") from None

    async def strike(self, how):
        process, counts = self.service.process, await asyncio.to_thread(self.counts)
        process.send_signal(how)
        if how == signal.SIGSTOP:
            await asyncio.sleep(8)
            process.send_signal(signal.SIGCONT)
            return
        await asyncio.to_thread(process.wait)
        self.service, self._past_counts = self._start(), counts
        await self.ready()

    async def seconds_to_notice_a_freeze(self, call):
        await call()
        self.service.process.send_signal(signal.SIGSTOP)
        began = time.monotonic()
        with suppress(UnavailableError):
            await call()
        seconds = time.monotonic() - began
        self.service.process.send_signal(signal.SIGCONT)
        return round(seconds, 1)

    def counts(self):
        """Its counters over all its lives, but for what each did after it was struck."""
        found = {name.removeprefix("mmhandoff_"): n for name, n in scrape(self.page).items()}
        return self._past_counts + Counter({k: n for k, n in found.items() if "_total:" in k})

    def resident_mib(self):
        return psutil.Process(self.service.process.pid).memory_info().rss / MIB

    def holdings(self):
        process = psutil.Process(self.service.process.pid)
        # Before the scrape, whose own connection the service closes a moment after it answers.
        descriptors, connections = process.num_fds(), len(process.net_connections())
        metrics = scrape(self.page)
        return {
            "held_bytes": metrics["mmhandoff_held_bytes"],
            "pixel_bytes": metrics.get("mmhandoff_pixel_bytes", 0),
            "upload_bytes": metrics.get("mmhandoff_upload_bytes", 0),
            "queued": sum(value for name, value in metrics.items() if "queue_depth" in name),
            "descriptors": descriptors,
            "connections": connections,
            "segments_mapped": sum("mmhandoff-" in each.path for each in process.memory_maps()),
        }
