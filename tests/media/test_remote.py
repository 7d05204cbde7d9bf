import asyncio
import gzip
import socket
import traceback
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from mmhandoff.core.errors import InvalidRequestError, LimitExceededError, NotAllowedError
from mmhandoff.media import download
from tests.media import clips

BODY = bytes(range(256)) * 1000


@dataclass
class Site:
    host: str = ""
    requests: list = field(default_factory=list)

    def url(self, path):
        return f"http://{self.host}{path}"

    async def answer(self, request):
        self.requests.append(request)
        match request.path:
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/loop":
                return web.Response(status=307, headers={"Location": "/loop"})
            case "/status":
                return web.Response(status=int(request.query["code"]))
            case "/gzip":
                packed = gzip.compress(bytes(10_000_000))
                return web.Response(body=packed, headers={"Content-Encoding": "gzip"})
            case "/endless" | "/drip" | "/promise" | "/cut":
                return await self.stream(request)
        return web.Response(body=BODY)

    async def stream(self, request):
        response = web.StreamResponse()
        if request.path in ("/promise", "/cut"):
            response.content_length = 1 << 40 if request.path == "/promise" else 1000
        await response.prepare(request)
        while request.path != "/cut":
            await response.write(BODY if request.path == "/endless" else b"x")
            await asyncio.sleep(0.01)
        await response.write(b"x")
        request.transport.close()
        return response


async def serve():
    site = Site()
    runner = web.ServerRunner(web.Server(site.answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    site.host = f"127.0.0.1:{runner.addresses[0][1]}"
    return site, runner


@pytest.fixture
async def site():
    site, runner = await serve()
    yield site
    await runner.cleanup()


@pytest.fixture
async def other():
    site, runner = await serve()
    yield site
    await runner.cleanup()


async def get(url, *allowed, max_bytes=1 << 20, timeout=30):
    return (await download(url, allowed, max_bytes=max_bytes, timeout=timeout)).body


async def test_a_host_is_allowed_on_one_port_or_on_all(site):
    assert await get(site.url("/a"), site.host) == BODY
    assert await get(site.url("/a"), "127.0.0.2", "127.0.0.1") == BODY


async def test_host_names_match_in_any_case(site):
    assert await get(site.url("/a").replace("127.0.0.1", "LocalHost"), "localHOST") == BODY


@pytest.mark.parametrize("allowed", [[], [""], ["*"], ["127.0.0.2"], ["27.0.0.1"], ["127.0.0.1:x"]])
async def test_any_other_host_is_never_called(site, allowed):
    with pytest.raises(NotAllowedError, match=rf"media.host_not_allowed.*{site.host}"):
        await get(site.url("/a"), *allowed)
    assert not site.requests


async def test_an_allowed_name_elsewhere_in_the_url_does_not_count(site, other):
    for url in (f"http://{site.host}@{other.host}/a", f"http://{other.host}#@{site.host}/a"):
        with pytest.raises(NotAllowedError):
            await get(url, site.host)
    assert not other.requests


async def test_each_redirect_is_checked(site, other):
    url = site.url(f"/redirect?to=/redirect?to={other.url('/a')}")
    with pytest.raises(NotAllowedError, match=rf"redirect from {site.host} names {other.host}"):
        await get(url, site.host)
    assert (len(site.requests), len(other.requests)) == (2, 0)
    assert await get(url, site.host, other.host) == BODY


async def test_a_redirect_without_a_scheme_is_checked(site, other):
    with pytest.raises(NotAllowedError):
        await get(site.url(f"/redirect?to=//{other.host}/a"), site.host)


async def test_credentials_do_not_follow_a_redirect_to_another_host(site, other):
    await get(f"http://me:pw@{site.host}/redirect?to={other.url('/a')}", "127.0.0.1")
    assert site.requests[0].headers["Authorization"] == "Basic bWU6cHc="
    assert "Authorization" not in other.requests[0].headers


async def test_only_http_and_https_are_fetched(site, tmp_path):
    path = tmp_path / "private"
    path.write_bytes(BODY)
    for url in (path.as_uri(), f"ftp://{site.host}/a", "http://[bad/", "http://127.0.0.1:99999/"):
        for start in (url, site.url(f"/redirect?to={url}")):
            with pytest.raises(InvalidRequestError, match=r"media\.bad_url"):
                await get(start, "127.0.0.1")
    for url in ("", str(path), "http:///a"):
        with pytest.raises(InvalidRequestError, match=r"media\.bad_url"):
            await get(url, "127.0.0.1", "")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a%2Fb%7e?sig=x%2Fy%3D%3a+z", "/a%2Fb%7e?sig=x%2Fy%3D%3a+z"),
        ("/my café.png", "/my%20caf%C3%A9.png"),
        ("", "/"),
    ],
)
async def test_a_url_is_escaped_only_if_it_needs_to_be(site, given, sent):
    await get(site.url(given), site.host)
    assert site.requests[0].raw_path == sent


async def test_proxy_variables_are_ignored(site, other, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, other.url(""))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    await get(site.url("/a"), site.host)
    assert (len(site.requests), len(other.requests)) == (1, 0)


async def test_a_body_may_have_exactly_the_limit(site):
    assert await get(site.url("/a"), site.host, max_bytes=len(BODY)) == BODY
    with pytest.raises(LimitExceededError, match=r"limit.media_bytes.*256000.*255999"):
        await get(site.url("/a"), site.host, max_bytes=len(BODY) - 1)


@pytest.mark.parametrize("path", ["/promise", "/endless", "/gzip"])
async def test_too_large_a_body_is_refused_without_reading_it_all(site, path):
    with pytest.raises(LimitExceededError, match=r"limit\.media_bytes"):
        await get(site.url(path), site.host)


@pytest.mark.parametrize(
    ("path", "timeout", "cause"),
    [
        ("/status?code=404&", 30, "HTTP 404"),
        ("/status?code=206&", 30, "HTTP 206"),
        ("/status?code=302&", 30, "HTTP 302"),
        ("/loop?", 30, "redirected more than 5 times"),
        ("/cut?", 30, "cut short"),
        ("/drip?", 0.2, "more than 0.2 s"),
    ],
)
async def test_a_failure_names_its_cause_and_no_secret(site, path, timeout, cause):
    url = f"http://me:hunter2@{site.host}{path}token=hunter2"
    with pytest.raises(InvalidRequestError, match=rf"media.download_failed.*{cause}") as caught:
        await get(url, site.host, timeout=timeout)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_refused_host_is_named_without_its_secrets(site):
    with pytest.raises(NotAllowedError) as caught:
        await get(f"http://me:hunter2@{site.host}/a?token=hunter2")
    assert "hunter2" not in str(caught.value)


async def test_a_refused_connection_is_a_failed_download():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(InvalidRequestError, match=r"download_failed.*connection refused"):
            await get(f"http://127.0.0.1:{silent.getsockname()[1]}/", "127.0.0.1")


async def test_https_to_a_plain_server_is_a_failed_download(site):
    with pytest.raises(InvalidRequestError, match=r"download_failed.*TLS"):
        await get(f"https://{site.host}/a", site.host)


async def test_a_playlist_cannot_make_the_decoder_fetch_a_url(site):
    segment = site.url("/a.ts")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{segment}\n#EXT-X-ENDLIST\n"
    with pytest.raises(InvalidRequestError, match=r"media\.undecodable"):
        await asyncio.to_thread(clips.read, playlist.encode())
    assert not site.requests
