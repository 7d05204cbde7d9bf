"""The errors of an item, which requests share, and which each tells of in its own terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from mmhandoff.core.errors import InternalError, LeaseLostError, MMHandoffError
from mmhandoff.media import MispredictedError
from mmhandoff.server.calls import as_typed

T = TypeVar("T")


class Origin(NamedTuple):
    field: str  # where an item stands in a request, as the caller wrote it
    modality: str


@contextmanager
def naming(origin: Origin) -> Iterator[None]:
    try:
        yield
    except MMHandoffError as error:
        message = f"{origin.field} ({origin.modality}): {error.message}"
        raise type(error)(error.rule, message, origin.field) from None


def call_back_end(method: Callable[..., T], *args: object) -> T:
    """For an executor. No asyncio future can carry a StopIteration, so its request would hang."""
    try:
        return method(*args)
    except StopIteration as error:
        raise RuntimeError("the encoder's back end raised StopIteration") from error


def detached(error: BaseException) -> MMHandoffError:
    """A copy with no traceback, which would keep the media and the pixels alive."""
    typed = mispredicted() if isinstance(error, MispredictedError) else as_typed(error)
    return type(typed)(typed.rule, typed.message, typed.field)


def mispredicted() -> LeaseLostError:
    """Of this class, since every release of the SDK then encodes again."""
    message = "the file does not hold what its headers promised; encode again, and it will be read"
    return LeaseLostError("lease.mispredicted", f"{message} in full first")


def is_misprediction(error: MMHandoffError) -> bool:
    return error.rule == "lease.mispredicted"


def miscount(what: str) -> InternalError:
    return InternalError("rows.count_mismatch", f"the vision tower gave {what}")
