"""TLS from PEM files, and bearer tokens. No message here repeats a token."""

from __future__ import annotations

import hmac
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from mmhandoff.core.errors import InvalidRequestError

File = str | os.PathLike[str]

_TOKEN = re.compile(r"[!-~]{1,4096}")


@dataclass(frozen=True, kw_only=True)
class Tls:
    """TLS settings, as paths of PEM files.

    Attributes:
        ca: The authority that signs the services' certificates. None: the system's roots.
        cert, key: The caller's own certificate and key, for a service that asks for them.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidRequestError("setting.invalid", "a TLS certificate and key go together")


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_pem(tls.ca), _pem(tls.key), _pem(tls.cert))


def server_credentials(tls: Tls, client_ca: File | None) -> grpc.ServerCredentials:
    pair = (_pem(tls.key) or b"", _pem(tls.cert) or b"")
    return grpc.ssl_server_credentials([pair], _pem(client_ca), client_ca is not None)


def _pem(file: File | None) -> bytes | None:
    if file is None:
        return None
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        message = f"cannot read {os.fspath(file)!r}: {error.strerror}"
        raise InvalidRequestError("setting.invalid", message) from None
    if b"-----BEGIN " not in data:
        raise InvalidRequestError("setting.invalid", f"{os.fspath(file)!r} is not a PEM file")
    return data


def read_tokens(file: str | os.PathLike[str] | None) -> list[str]:
    """A file has one token a line, so that an old and a new one can overlap for a time."""
    if file is None:
        return []
    name = repr(os.fspath(file))
    try:
        lines = Path(file).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        message = f"cannot read {name}: {error.strerror}"
        raise InvalidRequestError("setting.invalid", message) from None
    tokens = [valid_token(line, f"a line of {name}") for line in lines if line.strip()]
    if not tokens:
        raise InvalidRequestError("setting.invalid", f"{name} holds no token")
    return tokens


def admits(authorization: str, tokens: Sequence[str]) -> bool:
    """Whether the header shows one of these as a bearer token. With none, anyone is admitted."""
    scheme, _, shown = authorization.partition(" ")
    given = shown.strip().encode(errors="replace")
    matches = [hmac.compare_digest(given, token.strip().encode()) for token in tokens]
    return not tokens or (scheme.lower() == "bearer" and any(matches))


def valid_token(text: str, what: str) -> str:
    if not isinstance(text, str) or not _TOKEN.fullmatch(token := text.strip()):
        message = f"{what} is not 1 to 4096 printable ASCII characters with no space among them"
        raise InvalidRequestError("setting.invalid", message)
    return token
