"""Sets a process up to read rows: a prefill service, or an engine's own worker."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from mmhandoff.rpc.channels import KEEPALIVE_SECONDS
from mmhandoff.rpc.credentials import Tls, channel_credentials, read_tokens
from mmhandoff.rpc.encoder_channels import EncoderChannels
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.bulk_socket import BulkReceiver
from mmhandoff.transport.cuda_ipc import CudaIpcReceiver
from mmhandoff.transport.gpu import Gpu
from mmhandoff.transport.grpc_stream import GrpcReceiver
from mmhandoff.transport.interface import Receiver
from mmhandoff.transport.nixl import NixlReceiver, starting_nixl
from mmhandoff.transport.shared_memory import SharedMemoryReceiver

_SWEEP_SECONDS = 2.0


@dataclass(frozen=True)
class Intake:
    """What a process's readers share."""

    channel_for: Callable[[str], grpc.aio.Channel]  # raises for an encoder that is not allowed
    receivers: Sequence[Receiver]  # best first
    buffers: Arena
    token: str | None = field(default=None, repr=False)  # shown to encoders
    gpu: Gpu | None = None  # for an engine that takes rows by `copy_to`
    admit: Callable[[str], Awaitable[None]] | None = None  # of an address, before `channel_for`


@dataclass(frozen=True, kw_only=True)
class IntakeSettings:
    """Mostly the prefill flags of the same names, as JSON values, to pass to other processes."""

    max_held_bytes: int = 4 << 30
    reserve_seconds: float = 10.0
    shm_dir: str = "/dev/shm"
    shm_checksums: bool = False
    nixl: bool = False
    gpu: int | None = None  # the device's number, to accept CUDA IPC
    transport: str = "auto"
    allow_encoder: tuple[str, ...] = ()
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    token_file: str | None = None  # its first token is shown to encoders
    keepalive_seconds: float = KEEPALIVE_SECONDS


def open_intake(settings: IntakeSettings, resources: ExitStack) -> Intake:
    """An `Intake` for the running loop, which lasts until `resources` is closed."""
    buffers = Arena(settings.max_held_bytes, wait_seconds=settings.reserve_seconds)
    shared = SharedMemoryReceiver(Path(settings.shm_dir), settings.shm_checksums)
    receivers: list[Receiver] = [shared]
    sweeps = [shared.drop_dead_segments]
    if gpu := None if settings.gpu is None else Gpu(settings.gpu):
        receivers.insert(0, on_device := CudaIpcReceiver(gpu))
        sweeps.append(on_device.close_idle_handles)
    resources.callback(asyncio.create_task(_repeat(sweeps)).cancel)
    if settings.nixl or settings.transport == NixlReceiver.name:
        with starting_nixl():
            receivers.append(NixlReceiver())
    receivers += [BulkReceiver(), GrpcReceiver()]
    chosen = [each for each in receivers if settings.transport in ("auto", each.name)]

    token = next(iter(read_tokens(settings.token_file)), None)
    channels = encoder_channels(settings)
    channels.follow()
    return Intake(channels, chosen, buffers, token, gpu, channels.admit)


def encoder_channels(settings: IntakeSettings) -> EncoderChannels:
    tls = None
    if settings.tls_ca or settings.tls_cert:
        tls = Tls(ca=settings.tls_ca, cert=settings.tls_cert, key=settings.tls_key)
        channel_credentials(tls)  # an unreadable file is found now, not by the first request
    return EncoderChannels(settings.allow_encoder, tls, settings.keepalive_seconds)


async def _repeat(sweeps: Sequence[Callable[[], None]]) -> None:
    while True:
        for sweep in sweeps:
            sweep()
        await asyncio.sleep(_SWEEP_SECONDS)
