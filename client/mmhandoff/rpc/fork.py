"""gRPC's asyncio threads do not survive a fork, and a child that waited for them would hang.

They run only while a channel or a server exists. A child that is forked at any other time starts
its own, and works.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref

import grpc

from mmhandoff.core.errors import InvalidRequestError

_POLLER = "(_poll_wrapper)"  # a thread's name ends with its target, and this is gRPC's

_channels: weakref.WeakSet[grpc.aio.Channel] = weakref.WeakSet()
_was_polling = False  # at the latest fork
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


def keep_in_children(channel: grpc.aio.Channel) -> None:
    """A child that freed it would wait for the lost threads, or close its parent's connection."""
    _channels.add(channel)


def _before() -> None:
    global _was_polling
    _was_polling = any(thread.name.endswith(_POLLER) for thread in threading.enumerate())


def _in_child() -> None:
    global _has_lost_grpc
    _has_lost_grpc |= _was_polling
    for channel in _channels:  # a list would be cleared as the interpreter exits
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


os.register_at_fork(before=_before, after_in_child=_in_child)
