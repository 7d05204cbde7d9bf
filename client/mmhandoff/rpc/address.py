"""Addresses: host:port, where an IPv6 host is in brackets, or unix:PATH."""

from __future__ import annotations

import ipaddress
import re

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)
# gRPC reads it as a URI, in which these characters would name another path.
_UNIX = re.compile(r"unix:(?://(?=/))?(?!//)([^%?#\0]+)")
_SCHEMES = ("unix", "unix-abstract", "vsock", "dns", "ipv4", "ipv6", "xds", "google-c2p")


def socket_path(address: str) -> str | None:
    match = _UNIX.fullmatch(address)
    return match[1] if match else None


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    # gRPC would take a host such as "unix" for a scheme.
    if not match or (match[2] or "").lower() in _SCHEMES or int(match[3]) > 65535:
        raise ValueError(f"{address!r} is not host:port")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def named_host(address: str) -> tuple[str, int] | None:
    """The host and port, if the host is a DNS name. Any other target is gRPC's to interpret."""
    try:
        host, port = split_address(address)
    except ValueError:
        return None
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host, port
    return None


def is_local(address: str) -> bool:
    """Whether only this host can reach it."""
    if socket_path(address):
        return True
    host, _ = split_address(address.lower())
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
