"""What an engine's own HTTP server refuses, and what it tells the caller of a failure."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import urlsplit

from mmhandoff.core import errors

# Failures that another attempt, or another encoder, may get past.
TRANSIENT = (errors.UnavailableError, errors.LeaseLostError, errors.CorruptDataError)
CALLERS_FAULT = (errors.InvalidRequestError, errors.LimitExceededError, errors.NotAllowedError)


def reply_to(error: errors.MMHandoffError, log: logging.Logger) -> tuple[HTTPStatus, str]:
    """The HTTP status and message for the caller."""
    if isinstance(error, errors.OverloadedError):
        return HTTPStatus.TOO_MANY_REQUESTS, str(error)
    if isinstance(error, CALLERS_FAULT) and not error.rule.startswith(("lease.", "setting.")):
        return HTTPStatus.BAD_REQUEST, str(error)
    log.error("%s", error)  # it may name addresses, which are not the caller's business
    if isinstance(error, TRANSIENT):
        message = f"{error.rule}: the media encoder is not available; try again"
        return HTTPStatus.SERVICE_UNAVAILABLE, message
    message = f"{error.rule}: the media could not be handed off; see the server's log"
    return HTTPStatus.INTERNAL_SERVER_ERROR, message


def require_allowed(url: str, domains: Sequence[str] | None) -> None:
    """Applies the engine's --allowed-media-domains to a URL.

    The encoder applies its own list as well, and only that list applies to redirects.
    """
    if not domains or url.lstrip()[:4].lower() != "http":
        return
    parts = urlsplit(url.strip())
    # URL parsers disagree about where a host with a backslash ends.
    if parts.hostname not in domains or "\\" in parts.netloc:
        message = f"--allowed-media-domains does not list {parts.hostname!r:.100}"
        raise errors.NotAllowedError("media.host_not_allowed", message, "messages")


def unsupported(field: str, message: str) -> errors.InvalidRequestError:
    return errors.InvalidRequestError("request.unsupported", message, field)


def own_template_only() -> errors.InvalidRequestError:
    message = "chat_template cannot be used with media: the encoder renders the model's own"
    return unsupported("chat_template", message)


def no_special_tokens() -> errors.InvalidRequestError:
    message = "add_special_tokens cannot be used with media: the encoder begins the prompt"
    return unsupported("add_special_tokens", message)
