"""The one place where exceptions become gRPC statuses, and statuses become exceptions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from mmhandoff.core import errors
from mmhandoff.core.errors import MMHandoffError, Violation

DETAILS_KEY = "grpc-status-details-bin"
_DOMAIN = "mmhandoff"
_ABOUT_PINGS = re.compile("too.many.pings|ping.timeout|keepalive", re.IGNORECASE)

# Peers drop trailers past 8 KiB, and the status with them.
_MAX_TEXT_BYTES = 700
_MAX_DETAIL_BYTES = 2000


def to_status(error: MMHandoffError) -> tuple[grpc.StatusCode, str, bytes]:
    """The code, the message, and a `google.rpc.Status` to send under `DETAILS_KEY`."""
    code, text = grpc.StatusCode[error.code], _shorten(str(error))
    listed = error_details_pb2.PreconditionFailure()
    for found in error.violations:
        listed.violations.add(
            type=found.rule, subject=_shorten(found.field), description=_shorten(found.message)
        )
        if listed.ByteSize() > _MAX_DETAIL_BYTES:
            del listed.violations[-1]
            break
    status = status_pb2.Status(code=code.value[0], message=text)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.rule, domain=_DOMAIN))
    status.details.add().Pack(listed)
    if isinstance(error, errors.OverloadedError) and error.retry_after:
        hint = error_details_pb2.RetryInfo()
        hint.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        status.details.add().Pack(hint)
    return code, text, status.SerializeToString()


def _shorten(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")


@contextmanager
def typed_errors(
    peer: str, time_remaining: Callable[[], float | None] = lambda: None
) -> Iterator[None]:
    """Turn a failed call into its exception. `peer` reads like "the encoder at host:port"."""
    try:
        yield
    except grpc.aio.AioRpcError as failure:
        raise _from_status(failure, peer, time_remaining()) from None


def _from_status(
    failure: grpc.aio.AioRpcError, peer: str, time_remaining: float | None
) -> MMHandoffError:
    code, details = failure.code().name, failure.details() or ""
    if details == "Internal error from Core":  # a write failed, and gRPC has lost the cause
        is_late = time_remaining is not None and time_remaining < 0.01
        code, details = "DEADLINE_EXCEEDED" if is_late else "UNAVAILABLE", "an upload was cut off"
    kind = errors.kind_of(code)
    found, retry_after = _details(failure)
    if found:
        error = kind(found[0].rule, found[0].message, found[0].field, tuple(found[1:]))
        if isinstance(error, errors.OverloadedError):
            error.retry_after = retry_after
        return error
    # The rest come from gRPC itself, not from a service.
    if kind is errors.OverloadedError and "larger than max" in details:
        return errors.LimitExceededError("limit.message_bytes", f"{peer}: {details}")
    if code == "UNIMPLEMENTED":
        message = f"{peer} does not offer that call; is it the address of the other service?"
        return errors.InvalidRequestError("rpc.unimplemented", message)
    if _ABOUT_PINGS.search(details):
        details += "; if it is alive, raise keepalive_seconds or --keepalive-seconds, or make it 0"
    what = {"UNAVAILABLE": "cannot be reached", "DEADLINE_EXCEEDED": "did not finish in time"}
    return kind(f"rpc.{code.lower()}", f"{peer} {what.get(code, 'failed')} ({details})")


def _details(failure: grpc.aio.AioRpcError) -> tuple[list[Violation], float | None]:
    listed, hint = error_details_pb2.PreconditionFailure(), error_details_pb2.RetryInfo()
    cause = error_details_pb2.ErrorInfo()
    packed = dict(tuple(failure.trailing_metadata() or ())).get(DETAILS_KEY, b"")
    with suppress(DecodeError):
        for detail in status_pb2.Status.FromString(packed).details:
            any(map(detail.Unpack, (listed, hint, cause)))
    found = [Violation(each.type, each.description, each.subject) for each in listed.violations]
    if not found and cause.domain == _DOMAIN and cause.reason:  # a peer need not list violations
        found = [
            Violation(cause.reason, (failure.details() or "").removeprefix(f"{cause.reason}: "))
        ]
    return found, hint.retry_delay.ToMilliseconds() / 1000 or None
