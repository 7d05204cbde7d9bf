"""The exceptions. Each class stands for one gRPC status code, so it survives a trip over RPC."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Violation:
    """One broken rule.

    Attributes:
        rule: A stable id, such as "mrope.length_mismatch".
        message: For people. Its wording may change.
        field: The path of the field at fault, such as "items[0].runs", or empty.
    """

    rule: str
    message: str
    field: str = ""

    def __str__(self) -> str:
        return f"{self.rule}: {self.message}"


class MMHandoffError(Exception):
    """The base of every error that mmhandoff raises.

    Attributes:
        rule, message, field: The first fault found, as in `Violation`. Branch on `rule`.
        violations: Every fault found, that one first.
        code: The name of the gRPC status code that the class stands for.
    """

    code: ClassVar[str] = "UNKNOWN"

    def __init__(
        self, rule: str, message: str, field: str = "", others: tuple[Violation, ...] = ()
    ) -> None:
        super().__init__(rule, message, field, others)
        self.rule = rule
        self.message = message
        self.field = field
        self.violations = (Violation(rule, message, field), *others)

    def __str__(self) -> str:
        return str(self.violations[0])


class InvalidRequestError(MMHandoffError):
    """The request, its media or an argument is wrong. Sending it again cannot help."""

    code = "INVALID_ARGUMENT"


class InvalidHandoffError(MMHandoffError):
    """The handoff breaks a rule, or was made for another model."""

    code = "FAILED_PRECONDITION"


class LimitExceededError(MMHandoffError):
    """The request is past a configured limit. Sending it again cannot help."""

    code = "OUT_OF_RANGE"


class UnauthenticatedError(MMHandoffError):
    """The bearer token is missing or wrong."""

    code = "UNAUTHENTICATED"


class NotAllowedError(MMHandoffError):
    """The request names a host or a file that is not allowed."""

    code = "PERMISSION_DENIED"


class LeaseLostError(MMHandoffError):
    """The rows were released or have expired. Encode again."""

    code = "NOT_FOUND"


class CorruptDataError(MMHandoffError):
    """Rows were damaged or cut short on their way."""

    code = "DATA_LOSS"


class OverloadedError(MMHandoffError):
    """The service has no room at present. Try again in `retry_after` seconds, if it is given."""

    code = "RESOURCE_EXHAUSTED"
    retry_after: float | None = None


class UnavailableError(MMHandoffError):
    """A service cannot be reached, or is shutting down. Try again later."""

    code = "UNAVAILABLE"


class DeadlineExceededError(MMHandoffError):
    """The call's time ran out."""

    code = "DEADLINE_EXCEEDED"


class CallCancelledError(MMHandoffError):
    """The call was cancelled before it finished."""

    code = "CANCELLED"


class InternalError(MMHandoffError):
    """The service or its back end is at fault, not the request."""

    code = "INTERNAL"


def kind_of(code: str) -> type[MMHandoffError]:
    """The class for the name of a gRPC status code."""
    return _BY_CODE.get(code, InternalError)


_BY_CODE = {kind.code: kind for kind in MMHandoffError.__subclasses__()}
