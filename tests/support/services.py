"""The real services on loopback: as processes of their own, or in this one, to plant faults."""

import asyncio
import http.client
import os
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from mmhandoff.client import AsyncClient
from mmhandoff.rpc.channels import open_channel
from mmhandoff.server.encoder.service import serve as serve_encoder
from mmhandoff.server.prefill.service import serve as serve_prefill
from mmhandoff.server.settings import EncoderSettings, PrefillSettings

# `make test-gpu` brings a command of its own, since mmhandoff may not be installed.
MMHANDOFF = os.environ.get("TESTED_COMMAND") or str(Path(sys.executable).with_name("mmhandoff"))
ROOT = Path(__file__).parents[2]
UCX_ON_LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}


class Process:
    def __init__(self, command, threads=1, log=None, **environment):
        self.environment = os.environ | {"OMP_NUM_THREADS": str(threads)} | environment
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=ROOT,
            env=self.environment,
        )
        self._address = None

    @property
    def address(self):
        if self._address is None:
            line = self.process.stdout.readline()
            assert line.startswith("listening on "), f"it ended with {self.process.wait()}"
            self._address = line.split()[-1]
        return self._address

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.terminate()
            try:
                self.process.wait(15)
            finally:
                self.process.kill()


def service(kind, model, *flags, core=None, **options):
    pinned = [] if core is None else ["taskset", "--cpu-list", core]
    command = [*pinned, MMHANDOFF, kind, "--model", model, "--listen=127.0.0.1:0"]
    return Process([*command, "--drain-seconds=0", *flags], **options)


def encoder_from_main(folder, *flags, **options):
    """From the main environment, whose transformers is newer than an engine's."""
    command = [ROOT / ".venv/bin/mmhandoff", "encoder", "--model", folder, "--device=cpu"]
    return Process([*command, "--listen=127.0.0.1:0", "--inline-bytes=0", *flags], **options)


@contextmanager
def both(model, *flags, encoder_flags=(), prefill_flags=(), **options):
    """The keyword arguments of a client. No rows go inline, so all of them are fetched."""
    with (
        service("encoder", model, "--inline-bytes=0", *flags, *encoder_flags, **options) as encoder,
        service("prefill", model, *flags, *prefill_flags, **options) as prefill,
    ):
        yield {"encoder": encoder.address, "prefill": prefill.address}


def encoder_here(backend, **settings):
    defaults = {"model": "", "listen": "127.0.0.1:0", "inline_bytes": 0, "drain_seconds": 0}
    return serve_encoder(EncoderSettings(**defaults | settings), backend)


def prefill_here(engine, **settings):
    defaults = {"model": "", "listen": "127.0.0.1:0", "drain_seconds": 0}
    return serve_prefill(PrefillSettings(**defaults | settings), engine)


@asynccontextmanager
async def here(backend, engine=None, encoder=(), prefill=()):
    """A client of services that run on the test's own loop."""
    async with AsyncExitStack() as stack:
        addresses = {
            "encoder": await stack.enter_async_context(encoder_here(backend, **dict(encoder))),
            "prefill": engine
            and await stack.enter_async_context(prefill_here(engine, **dict(prefill))),
        }
        client = await stack.enter_async_context(AsyncClient(**addresses))
        client.addresses = addresses
        yield client


async def eventually(condition, seconds=30):
    """The bound is there to end a hang, not to measure anything."""
    give_up = time.monotonic() + seconds
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < give_up, "the condition never came true"
        await asyncio.sleep(0.01)


async def health(address):
    """A status name, or None if nothing answers."""
    async with open_channel(address) as opened:
        try:
            answer = await health_pb2_grpc.HealthStub(opened).Check(health_pb2.HealthCheckRequest())
        except grpc.aio.AioRpcError:
            return None
    return answer.ServingStatus.Name(answer.status)


def free_address():
    """The port is left in TIME_WAIT, so the kernel gives it to nobody who asks for any port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return f"127.0.0.1:{listener.getsockname()[1]}"


def get(address, path):
    connection = http.client.HTTPConnection(address)
    with closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(address):
    """Values by name, as in "mmhandoff_calls_total:OK:Encode", with labels in order of name."""
    return {
        ":".join([sample.name, *dict(sorted(sample.labels.items())).values()]): sample.value
        for family in text_string_to_metric_families(get(address, "/metrics")[1])
        for sample in family.samples
    }


async def metric(address, name):
    """On a thread, since the service may be on this loop. One that is absent is None."""
    return (await asyncio.to_thread(scrape, address)).get(f"mmhandoff_{name}")


async def until_metric(address, name, condition):
    async def holds():
        return condition(await metric(address, name))

    await eventually(holds)


async def held_bytes(client):
    return (await client.encoder_info()).held_bytes


async def until_nothing_is_held(client):
    async def is_empty():
        info = await client.encoder_info()
        return info.held_bytes == info.pixel_bytes == info.upload_bytes == 0

    await eventually(is_empty)
