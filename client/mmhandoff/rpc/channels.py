"""Opening a gRPC channel, and the options that both of its ends share."""

from __future__ import annotations

import math

import grpc

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.rpc import fork
from mmhandoff.rpc.credentials import Tls, channel_credentials

# Uploads and rows are streamed, so this bounds only a handoff, with any rows inline.
_MAX_MESSAGE_BYTES = 1 << 30

KEEPALIVE_SECONDS = 1.5
_NEVER = (1 << 31) - 1  # milliseconds; gRPC takes this value to mean no pings

_CHANNEL_OPTIONS = (
    # A fixed window, which bounds what arrives for items that are pinned but not yet being read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 1 << 20),
    # An http_proxy meant for downloads must not capture traffic between the services.
    ("grpc.enable_http_proxy", 0),
    # Channels to one address would otherwise share a connection, and so the pause after it failed.
    ("grpc.use_local_subchannel_pool", 1),
    # By default a channel may wait two minutes to retry a peer that has restarted.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, the time allowed for connecting. The default is 20 s.
    ("grpc.min_reconnect_backoff_ms", 3000),
)


def shared_options(keepalive_seconds: float) -> list[tuple[str, int]]:
    """The options of both channels and servers: keep-alive pings, and the largest message.

    Pings end the calls of a peer that has died or frozen, which frees the rows that it was reading.
    gRPC answers them on its own threads, so a busy Python process does not miss one.
    """
    if not isinstance(keepalive_seconds, int | float) or not keepalive_seconds >= 0:
        message = f"keepalive_seconds is {keepalive_seconds!r:.80}, not a number of at least 0"
        raise InvalidRequestError("setting.invalid", message)
    every, patience = (
        math.ceil(min(factor * keepalive_seconds, _NEVER)) or _NEVER for factor in (1000, 2000)
    )
    return [
        ("grpc.keepalive_time_ms", every),
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
        ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    ]


def open_channel(
    address: str,
    tls: Tls | None = None,
    keepalive_seconds: float = KEEPALIVE_SECONDS,
    authority: str | None = None,
) -> grpc.aio.Channel:
    """`authority` is the name:port that a proxy is told, and that a certificate must be for."""
    named = [("grpc.default_authority", authority)] if authority else []
    options = (*shared_options(keepalive_seconds), *_CHANNEL_OPTIONS, *named)
    if tls is None:
        return fork.opened(lambda: grpc.aio.insecure_channel(address, options))
    return fork.opened(lambda: grpc.aio.secure_channel(address, channel_credentials(tls), options))
