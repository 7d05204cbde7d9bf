"""Listening sockets, and the addresses by which peers reach them."""

from __future__ import annotations

import logging
import os
import socket
from pathlib import Path

import grpc

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.rpc.address import is_local, join_address, socket_path, split_address
from mmhandoff.rpc.channels import shared_options
from mmhandoff.rpc.credentials import Tls, read_tokens, server_credentials
from mmhandoff.server.settings import EncoderSettings, PrefillSettings, ServiceSettings
from mmhandoff.transport.intake import encoder_channels

_log = logging.getLogger("mmhandoff.server")

_SERVER_OPTIONS = (
    # With SO_REUSEPORT, a second service on the port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    # A reader pins all of a prompt's items at once. Past 1,000 waiting calls gRPC drops some.
    ("grpc.server.max_pending_requests", 1 << 17),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
)


def bind(settings: ServiceSettings) -> tuple[grpc.aio.Server, str]:
    """A server that has not been started, and its address."""
    address, credentials = settings.listen, _credentials(settings)
    if path := socket_path(address):
        _try_path(path)
        address = f"unix:{Path(path).absolute()}"  # a peer has another working directory
    if is_local(address):  # UCX would otherwise listen on every interface
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    server = grpc.aio.server(
        options=(*shared_options(settings.keepalive_seconds), *_SERVER_OPTIONS)
    )
    try:
        port = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        hint = "; do the TLS certificate and key match?" if credentials else ""
        raise InvalidRequestError("setting.invalid", f"cannot listen on {address}{hint}") from None
    return server, address if path else join_address(split_address(address)[0], port)


def listen_on(address: str) -> socket.socket:
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, ValueError) as error:
        raise _cannot_listen(address, str(error).partition(" (while")[0]) from None


def try_settings(settings: ServiceSettings) -> None:
    """Find a mistake now, not after a model has taken minutes to load."""
    others = [settings.metrics_listen]
    if isinstance(settings, EncoderSettings):
        _try_advertised(settings.advertise or settings.listen)
        others.append(settings.bulk_listen)
        encoder_channels(settings.intake)
    elif isinstance(settings, PrefillSettings):
        encoder_channels(settings.intake)
        read_tokens(settings.encoder_token_file)
    for address in filter(None, others):
        listen_on(address).close()
    if path := socket_path(settings.listen):
        _try_path(path)
    else:
        listen_on(settings.listen).close()
    _credentials(settings)
    read_tokens(settings.token_file)


def warn_of_exposure(settings: ServiceSettings) -> None:
    if settings.tls_cert and (settings.nixl or getattr(settings, "bulk_listen", None)):
        _log.warning("rows that go by NIXL or the bulk socket are not covered by TLS")
    if is_local(settings.listen):
        return
    if not settings.token_file and not settings.tls_client_ca:
        _log.warning("anyone who can reach %s may call this service", settings.listen)
    elif not settings.tls_cert:
        _log.warning("without --tls-cert, tokens and rows cross the network in the clear")


def _try_advertised(address: str) -> None:
    try:
        host = socket_path(address) or split_address(address)[0]
    except ValueError as error:
        raise InvalidRequestError("setting.invalid", str(error)) from None
    if host in ("0.0.0.0", "::"):
        message = f"no peer can connect to {address}; give --advertise HOST:PORT"
        raise InvalidRequestError("setting.invalid", message)


def _try_path(path: str) -> None:
    """gRPC would remove a socket that is in its way, even one that a live service is using."""
    file = Path(path).absolute()
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            if file.is_socket() and probe.connect_ex(str(file)):
                file.unlink()  # left by a service that was killed
            probe.bind(str(file))
            file.unlink()
        except OSError as error:
            reason = "Address already in use" if file.exists() else error.strerror or str(error)
            raise _cannot_listen(f"unix:{path}", reason) from None


def _credentials(settings: ServiceSettings) -> grpc.ServerCredentials | None:
    own = Tls(cert=settings.tls_cert, key=settings.tls_key)
    if settings.tls_client_ca and not own.cert:
        raise InvalidRequestError("setting.invalid", "--tls-client-ca needs --tls-cert")
    return server_credentials(own, settings.tls_client_ca) if own.cert else None


def _cannot_listen(address: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError("setting.invalid", f"cannot listen on {address}: {reason}")
