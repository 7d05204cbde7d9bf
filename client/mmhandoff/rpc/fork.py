"""gRPC's threads do not survive a fork, and a child that waited for them would hang.

They run only while a channel or a server exists. A child that is forked at any other time starts
its own, and works.
"""

from __future__ import annotations

import ctypes
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import grpc

from mmhandoff.core.errors import InvalidRequestError

_POLLER = "(_poll_wrapper)"  # a thread's name ends with its target, and this is gRPC's
_NATIVE_THREADS = (b"event_engine", b"lifeguard", b"grpc")
_STOP_SECONDS = 2.0

_channels: weakref.WeakSet[grpc.aio.Channel] = weakref.WeakSet()
_closed: weakref.WeakSet[grpc.aio.Channel] = weakref.WeakSet()
_has_started = False
_was_running = False  # at the latest fork
_has_lost_grpc = False


def has_lost_grpc() -> bool:
    return _has_lost_grpc


def require_grpc() -> None:
    if _has_lost_grpc:
        raise InvalidRequestError(
            "rpc.forked",
            "this process was forked while its parent was using gRPC, which cannot work here; "
            "fork before the first call, or use multiprocessing's 'spawn' or 'forkserver'",
        )


def opened(open_channel: Callable[[], grpc.aio.Channel]) -> grpc.aio.Channel:
    """Open a channel and keep track of it, so that a fork knows that gRPC is running."""
    global _has_started, _was_running
    require_grpc()
    _channels.add(channel := open_channel())
    _has_started, _was_running = True, False
    return channel


async def close(channel: grpc.aio.Channel) -> None:
    await channel.close(None)
    _closed.add(channel)


def _is_running() -> bool:
    if any(thread.name.endswith(_POLLER) for thread in threading.enumerate()):
        return True
    # gRPC's own threads outlast that one. Until a channel is opened here, they are not our concern.
    for name in Path("/proc/self/task").glob("*/comm") if _has_started else ():
        with suppress(OSError):  # it has just ended
            if name.read_bytes().startswith(_NATIVE_THREADS):
                return True
    return False


def _before() -> None:
    """Note whether gRPC is running as the process forks.

    gRPC takes a moment to stop after its last channel, so this waits for it, unless it was still
    running at the previous fork.
    """
    global _was_running
    if _channels and _channels <= _closed:
        gc.collect()  # an error that was caught keeps its channel, in a cycle
    may_stop = _has_started and not _channels and not _was_running
    give_up = time.monotonic() + (_STOP_SECONDS if may_stop else 0)
    while (_was_running := _is_running()) and time.monotonic() < give_up:
        time.sleep(0.002)


def _in_child() -> None:
    global _has_lost_grpc
    _has_lost_grpc |= _was_running
    # The channels are leaked on purpose: freeing one would wait for the lost threads, or close the
    # parent's connection. Holding them in a list would still free them as the interpreter exits.
    for channel in _channels:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


os.register_at_fork(before=_before, after_in_child=_in_child)
