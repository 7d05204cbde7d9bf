"""Sets a process up to read rows: a prefill service, or an engine's own worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mmhandoff.rpc.channels import KEEPALIVE_SECONDS, EncoderChannels
from mmhandoff.rpc.credentials import Tls, channel_credentials, read_tokens
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.bulk_socket import BulkReceiver
from mmhandoff.transport.cuda_ipc import CudaIpcReceiver
from mmhandoff.transport.gpu import Gpu
from mmhandoff.transport.grpc_stream import GrpcReceiver
from mmhandoff.transport.interface import Receiver
from mmhandoff.transport.nixl import NixlReceiver, starting_nixl
from mmhandoff.transport.reader import Intake
from mmhandoff.transport.shared_memory import SharedMemoryReceiver

_SWEEP_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class IntakeSettings:
    """Mostly the prefill flags of the same names, as JSON values, for other processes."""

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
    """For the running loop, until `resources` is closed. Receivers are best first."""
    buffers = Arena(settings.max_held_bytes, wait_seconds=settings.reserve_seconds)
    shared = SharedMemoryReceiver(Path(settings.shm_dir), settings.shm_checksums)
    receivers: list[Receiver] = [shared]
    sweeps = [shared.forget_the_dead]
    if gpu := None if settings.gpu is None else Gpu(settings.gpu):
        receivers.insert(0, on_device := CudaIpcReceiver(gpu))
        sweeps.append(on_device.close_the_idle)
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
