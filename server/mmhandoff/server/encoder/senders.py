"""Opens the memory for rows, and the transports that the encoder offers."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from mmhandoff.rpc.address import join_address, socket_path, split_address
from mmhandoff.server.listening import listen_on
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.bulk_socket import BulkSender
from mmhandoff.transport.cuda_ipc import CudaIpcSender
from mmhandoff.transport.gpu import Gpu, ordinal_of
from mmhandoff.transport.grpc_stream import GrpcSender
from mmhandoff.transport.interface import Sender
from mmhandoff.transport.nixl import NixlSender, starting_nixl
from mmhandoff.transport.segment import Segment, reclaim
from mmhandoff.transport.shared_memory import SharedMemorySender

_log = logging.getLogger("mmhandoff.server")


def open_senders(
    settings: EncoderSettings, advertised: str, resources: ExitStack
) -> tuple[Arena, list[Sender]]:
    """Best first."""
    dense = settings.nixl or settings.cuda_ipc  # each has real memory for every address
    segment = _segment(settings, Arena.span_for(settings.max_held_bytes, dense), resources)
    arena = Arena(settings.max_held_bytes, segment, settings.reserve_seconds, dense=dense)
    senders: list[Sender] = [SharedMemorySender()] if segment else []
    if settings.cuda_ipc:
        arena.twin = on_device = CudaIpcSender(Gpu(ordinal_of(settings.device)), arena.size)
        senders.insert(0, on_device)
    if settings.nixl:
        with starting_nixl():
            nixl = NixlSender(arena.memory)
        resources.callback(nixl.close)
        senders.append(nixl)
    if settings.bulk_listen:
        listener = listen_on(settings.bulk_listen)
        host = split_address(settings.bulk_listen if socket_path(advertised) else advertised)[0]
        bulk = BulkSender(listener, join_address(host, listener.getsockname()[1]))
        resources.callback(bulk.close)
        senders.append(bulk)
    return arena, [*senders, GrpcSender()]


def _segment(settings: EncoderSettings, size: int, resources: ExitStack) -> Segment | None:
    if not settings.shared_memory:
        return None
    reclaim(settings.shm_dir)
    try:
        segment = Segment(settings.shm_dir, size)
    except OSError as error:
        _log.warning("no shared memory in %s: %s", settings.shm_dir, error.strerror)
        return None
    resources.callback(segment.close)
    # NIXL registers all of the memory at once, and RDMA then touches it.
    return segment if not settings.nixl or segment.back(0, size) else None
