"""Fetches a URL, from the hosts that the operator allows and no others."""

from __future__ import annotations

import asyncio
import io
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from email.utils import parsedate
from typing import NamedTuple

import aiohttp
from yarl import URL

from mmhandoff.core.errors import InvalidRequestError, LimitExceededError, NotAllowedError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_DIRECTIVE = re.compile(r'([a-z-]+)(?:="?([0-9]{1,12}))?')


@dataclass(frozen=True)
class Validators:
    """How to learn whether a body that was downloaded has changed."""

    url: str  # after redirects
    headers: Mapping[str, str]  # of a conditional request. Empty: the server gave no way to ask
    fresh_until: float  # on the monotonic clock. Until then the server is not asked


class Downloaded(NamedTuple):
    body: bytes | None  # None: the body that the caller kept is still current
    validators: Validators | None  # None: the body is not to be used again


async def download(
    url: str,
    allowed_hosts: Sequence[str],
    *,
    max_bytes: int,
    timeout: float,
    spend: Callable[[int], None] = lambda num_bytes: None,
    kept: Validators | None = None,
) -> Downloaded:
    """Get the body at `url`. `timeout` is in seconds, for all redirects and the body together.

    An allowed host is `host`, for any port, or `host:port`. Messages name only the host, since
    the rest of a URL may hold a secret. For the same reason no library error is chained.

    `spend` is told of more bytes before they are kept, and may refuse them by raising.
    `kept` is from an earlier download of this URL, whose body the caller still has.
    """
    target = _checked(url, None, allowed_hosts)
    if kept and kept.url == str(target) and time.monotonic() < kept.fresh_until:
        return Downloaded(None, kept)
    following = _follow(target, allowed_hosts, max_bytes, spend, kept)
    try:
        return await asyncio.wait_for(following, timeout)
    except asyncio.TimeoutError:
        raise _failed(target, f"it took more than {timeout:g} s") from None


async def _follow(
    target: URL,
    allowed_hosts: Sequence[str],
    max_bytes: int,
    spend: Callable[[int], None],
    kept: Validators | None,
) -> Downloaded:
    async with aiohttp.ClientSession(
        trust_env=False,
        timeout=aiohttp.ClientTimeout(),  # The caller's deadline is the only one.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
    ) as session:
        for _ in range(_MAX_REDIRECTS + 1):
            # Another file, to which the URL may lead by now, can have the same validators.
            asking = kept.headers if kept and kept.url == str(target) else {}
            try:
                async with session.get(target, allow_redirects=False, headers=asking) as response:
                    if response.status == 304 and asking:
                        if await _is_unchanged(session, response, asking):
                            return Downloaded(None, kept)
                        kept = None
                        continue
                    if response.status == 200:
                        validators = _validators(target, response)
                        body = await _read(response, target, max_bytes, spend)
                        return Downloaded(body, validators)
                    location = response.headers.get("Location")
                    if response.status not in _REDIRECTS or not location:
                        raise _failed(target, f"the server answered HTTP {response.status}")
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise _failed(target, _cause(error)) from None
            target = _checked(location, target, allowed_hosts)
    raise _failed(target, f"it was redirected more than {_MAX_REDIRECTS} times")


async def _is_unchanged(
    session: aiohttp.ClientSession, response: aiohttp.ClientResponse, asking: Mapping[str, str]
) -> bool:
    """A 304 to a date says only that the file is no newer. It may have been rolled back."""
    if (date := asking.get("If-Modified-Since")) is None:
        return True
    if "Last-Modified" not in response.headers:
        async with session.head(response.url) as response:
            pass
    return response.headers.get("Last-Modified", date) == date


def _validators(target: URL, response: aiohttp.ClientResponse) -> Validators | None:
    """`max-age` is trusted only if the file is immutable, or the server offers no revalidation."""
    given = response.headers
    control = dict(_DIRECTIVE.findall(",".join(given.getall("Cache-Control", ())).lower()))
    if "no-store" in control or "*" in given.get("Vary", ""):
        return None
    modified, date = (parsedate(given.get(name, "")) for name in ("Last-Modified", "Date"))
    asking = {}
    if (tag := given.get("ETag")) and tag.isascii():
        asking["If-None-Match"] = tag
    elif modified and date and modified < date:  # or it might change again within its second
        asking["If-Modified-Since"] = given["Last-Modified"]
    seconds = 0
    if "no-cache" not in control and ("immutable" in control or not asking):
        age = given.get("Age", "")
        seconds = int(control.get("s-maxage") or control.get("max-age") or 0)
        seconds -= int(age) if age.isdecimal() else 0
    if not asking and seconds <= 0:
        return None
    return Validators(str(target), asking, time.monotonic() + max(seconds, 0))


async def _read(
    response: aiohttp.ClientResponse, target: URL, max_bytes: int, spend: Callable[[int], None]
) -> bytes:
    spent = 0

    def check(num_bytes: int) -> None:
        nonlocal spent
        if num_bytes > max_bytes:
            raise LimitExceededError(
                "limit.media_bytes",
                f"the download from {_host(target)} has at least {num_bytes} bytes, "
                f"but max_media_bytes leaves room for {max_bytes}",
            )
        if num_bytes > spent:
            spend(num_bytes - spent)
            spent = num_bytes

    check(response.content_length or 0)
    body = io.BytesIO()  # It hands its buffer over at the end, where a join would copy.
    async for chunk in response.content.iter_chunked(1 << 16):
        check(body.tell() + len(chunk))
        body.write(chunk)
    return body.getvalue()


def _checked(text: str, base: URL | None, allowed_hosts: Sequence[str]) -> URL:
    """Parse once, so that the host which is checked is the host which is called."""
    subject = "the URL" if base is None else f"the redirect from {_host(base)}"
    try:
        url = _parse(text) if base is None else base.join(_parse(text))
        usable = url.scheme in ("http", "https") and bool(url.raw_host) and bool(url.port)
    except ValueError:
        usable = False
    if not usable:
        raise InvalidRequestError("media.bad_url", f"{subject} is not a valid http or https URL")
    if not any(_matches(entry, url) for entry in allowed_hosts):
        raise NotAllowedError(
            "media.host_not_allowed",
            f"{subject} names {_host(url)}, which is not an allowed media host",
        )
    return url


def _parse(text: str) -> URL:
    """Keep an already escaped path and query byte for byte: a signed URL depends on them."""
    url = URL(text)
    if not text.isascii() or not text.isprintable() or " " in text:
        return url
    exact = URL(text, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=exact.raw_path,
        query_string=exact.raw_query_string,
        encoded=True,
    )


def _matches(entry: str, url: URL) -> bool:
    is_bare_ipv6 = entry.count(":") > 1 and not entry.startswith("[")
    try:
        allowed = URL(f"//[{entry}]" if is_bare_ipv6 else f"//{entry}")
        return allowed.raw_host == url.raw_host and allowed.explicit_port in (None, url.port)
    except ValueError:
        return False


def _cause(error: Exception) -> str:
    """aiohttp's own messages quote the whole URL."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed, or the certificate is not trusted"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host name does not resolve"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the body was cut short or damaged"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return f"the server gave no valid answer ({type(error).__name__})"


def _host(url: URL) -> str:
    return f"{url.host_subcomponent}:{url.port}"


def _failed(url: URL, cause: str) -> InvalidRequestError:
    return InvalidRequestError(
        "media.download_failed", f"the download from {_host(url)} failed: {cause}"
    )
