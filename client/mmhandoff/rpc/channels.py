"""Opening channels: the settings that both ends share, and which encoders may be dialled."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address, ip_network

import grpc

from mmhandoff.core.errors import InvalidRequestError, NotAllowedError
from mmhandoff.rpc import fork
from mmhandoff.rpc.address import is_local, socket_path, split_address
from mmhandoff.rpc.credentials import Tls, channel_credentials

# Uploads and rows are streamed, so this bounds only a handoff, with any rows inline.
MAX_MESSAGE_BYTES = 1 << 30

# The encoder's word that it will read the whole upload. Without it a refusal could arrive in the
# middle of a write, and gRPC would then report the failed write and lose the refusal.
UPLOAD_HEADER = ("mmhandoff-upload", "go")

KEEPALIVE_SECONDS = 1.5
_NEVER = (1 << 31) - 1  # gRPC's word for it, in milliseconds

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

_MAX_CHANNELS = 256  # one that is dropped closes once its calls have ended


def shared_options(keepalive_seconds: float) -> list[tuple[str, int]]:
    """Pings end the calls, and so the pins, of a peer that has died or frozen.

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
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ]


def open_channel(
    address: str, tls: Tls | None = None, keepalive_seconds: float = KEEPALIVE_SECONDS
) -> grpc.aio.Channel:
    options = (*shared_options(keepalive_seconds), *_CHANNEL_OPTIONS)
    if tls is None:
        return fork.opened(lambda: grpc.aio.insecure_channel(address, options))
    return fork.opened(lambda: grpc.aio.secure_channel(address, channel_credentials(tls), options))


class EncoderChannels:
    """The encoders that a reader may fetch from, since a handoff can name any address.

    With no entries in `allowed`, loopback and Unix sockets are allowed.
    """

    def __init__(self, allowed: Collection[str], tls: Tls | None, keepalive_seconds: float) -> None:
        shared_options(keepalive_seconds)  # a wrong value is found now, not by the first request
        self._entries = [_matcher(entry) for entry in allowed] or [is_local]

        @lru_cache(_MAX_CHANNELS)
        def opened(address: str) -> grpc.aio.Channel:
            self._require_allowed(address)
            # A certificate that is meant for callers should not rule out a plain local encoder.
            is_plain = tls and not tls.ca and socket_path(address)
            return open_channel(address, None if is_plain else tls, keepalive_seconds)

        self._open = opened

    def __call__(self, address: str) -> grpc.aio.Channel:
        return self._open(address)

    async def admit(self, address: str) -> None:
        """Raise unless `address` is allowed. Call it before asking for its channel."""
        self._require_allowed(address)

    def _require_allowed(self, address: str) -> None:
        for allows in self._entries:
            with suppress(ValueError):  # an address of another kind than the entry
                if allows(address):
                    return
        raise NotAllowedError(
            "lease.encoder_not_allowed",
            f"the handoff's rows are at {address!r}, which --allow-encoder does not list",
        )


def _matcher(entry: str) -> Callable[[str], bool]:
    """An entry is a host, a host and port, a network such as 10.4.0.0/16, or unix:PATH."""
    if path := socket_path(entry):
        return lambda address: socket_path(address) == path
    with suppress(ValueError):
        network = ip_network(entry.strip("[]"))
        return lambda address: ip_address(split_address(address)[0]) in network
    with suppress(ValueError):
        host_and_port = split_address(entry.lower())
        return lambda address: split_address(address.lower()) == host_and_port
    with suppress(ValueError):
        host, _ = split_address(f"{entry.lower()}:0")
        return lambda address: split_address(address.lower())[0] == host
    message = f"--allow-encoder {entry!r} is not HOST, HOST:PORT, a network or unix:PATH"
    raise InvalidRequestError("setting.invalid", message)
