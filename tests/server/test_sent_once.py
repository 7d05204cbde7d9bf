"""Media that an encoder has seen is not sent or downloaded again, and is never mistaken."""

import os
import threading
from contextlib import asynccontextmanager
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from aiohttp import web

from mmhandoff.client import AsyncClient, Frames
from mmhandoff.client.request import read_chat
from mmhandoff.core import InvalidRequestError
from mmhandoff.rpc.address import join_address
from tests.support import services
from tests.support.chats import ask, image, noise, turn, video
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.relay import relay
from tests.support.services import eventually, free_address, metric, until_nothing_is_held
from tests.support.synthetic import recipe, request

MIB = 1 << 20
A, B, C = (recipe(8, seed=seed, filler="." * MIB) for seed in (1, 2, 3))
SIZE = len(A["video"])


@asynccontextmanager
async def counted(rig, **settings):
    """`await client.came_by(source)` gives the bytes of media since it was last asked."""
    page, before = free_address(), {}

    async def came_by(source):
        total = await metric(page, f"file_bytes_total:{source}") or 0
        new, before[source] = total - before.get(source, 0), total
        return new

    async with rig.here(metrics_listen=page, **settings) as client:
        client.came_by, client.page = came_by, page
        yield client
        await until_nothing_is_held(client)


async def rows_for(client, *parts, **fields):
    return (await client.chat(request(*parts, **fields)).result()).token_ids


async def test_ten_turns_put_a_video_on_the_wire_once(rig):
    sent = []
    async with (
        rig.here() as direct,
        relay(lambda: direct.addresses["encoder"], upstream=sent.append) as address,
        AsyncClient(**direct.addresses | {"encoder": address}) as client,
    ):
        for number in range(10):
            body = request(A)
            body["messages"] += [turn("assistant", "So."), turn("user", "And?")] * number
            assert (await client.chat(body).result()).token_ids == rig.expected(A)
    assert SIZE < sum(map(len, sent)) < SIZE + 20_000
    assert rig.encoder.prepared == [1]


async def test_a_large_file_on_disk_is_sent_once_and_again_when_it_changes(rig):
    path = rig.folder / "large"
    async with counted(rig) as client:
        for seed in (1, 2):
            part = recipe(8, seed=seed, filler="." * (17 * MIB + 5))
            path.write_bytes(part["video"])
            os.utime(path, (1e9, 1e9))
            for _ in range(2):
                assert await rows_for(client, video(path)) == rig.expected(part)
            assert await client.came_by("upload") == len(part["video"])
        await eventually(lambda: str(path) not in {f.path for f in psutil.Process().open_files()})


async def test_only_what_is_missing_is_sent_and_a_repeat_only_once(rig):
    many = [recipe(1, seed=seed) for seed in range(10, 30)]
    async with counted(rig) as client:
        await rig.answers(client, B, *many[::3])
        await client.came_by("upload")
        await rig.answers(client, A, B, *many, A, C, B)
        new = [A, C, *(each for each in many if each not in many[::3])]
        assert await client.came_by("upload") == sum(len(each["video"]) for each in new)


async def test_a_digest_opens_nothing_under_another_salt(rig):
    async with counted(rig) as client:
        for salt, expected in [("one", SIZE), ("two", SIZE), ("", SIZE), ("one", 0)]:
            assert await rows_for(client, A, cache_salt=salt) == rig.expected(A)
            assert await client.came_by("upload") == expected


async def test_a_false_digest_is_refused_and_poisons_nothing(rig, monkeypatch):
    def lying(*given):
        upload = read_chat(*given)
        upload.uploads[0] = B["video"]
        return upload

    async with counted(rig) as client:
        with monkeypatch.context() as patched:
            patched.setattr("mmhandoff.client.async_client.read_chat", lying)
            with refused("media.digest_mismatch", "messages[0].content[0]"):
                await rows_for(client, A | {"uuid": "a"})
        assert await metric(client.page, "cached_file_bytes") == 0
        await rig.answers(client, A)


@pytest.mark.parametrize(("cache_bytes", "again"), [(0, 3), (5 * MIB, 1), (8 * MIB, 0)])
async def test_files_are_kept_within_half_of_the_cache_and_the_oldest_go(rig, cache_bytes, again):
    async with counted(rig, cache_bytes=cache_bytes) as client:
        for each in (A, B, A, C):
            await rig.answers(client, each)
        assert await metric(client.page, "cached_file_bytes") <= cache_bytes // 2
        await client.came_by("upload")
        await rig.answers(client, A, B, C)
        assert await client.came_by("upload") == again * SIZE


async def test_a_file_that_is_kept_can_be_encoded_with_other_options(rig):
    async with counted(rig) as client:
        for options in ({}, {"fps": 1}):
            await rows_for(client, A, mm_processor_kwargs=options)
        assert (rig.encoder.prepared, await client.came_by("upload")) == ([1, 1], SIZE)


@pytest.mark.parametrize(
    "alone",
    [
        {"type": "video"},
        {"type": "video_url", "video_url": None},
        {"type": "video_url", "video_url": {}},
        {"type": "video_url", "video_url": {"url": None}},
        {"type": "video_url", "video_url": {"url": ""}},
    ],
)
async def test_a_uuid_alone_names_what_was_sent_under_the_same_salt(rig, alone):
    async with counted(rig) as client:
        await rows_for(client, A | {"uuid": "a"}, cache_salt="one")
        parts = B, alone | {"uuid": "a"}, C
        assert await rows_for(client, *parts, cache_salt="one") == rig.expected(B, A, C)
        with refused("media.uuid_unknown", "send the media again", "content[1] (video)") as caught:
            await rows_for(client, *parts, cache_salt="two")
        assert isinstance(caught.value, InvalidRequestError)
        assert await client.came_by("upload") == 3 * SIZE  # none for the one that was refused


async def test_media_beside_a_uuid_is_always_what_is_used(rig):
    alone = {"type": "video", "uuid": "a"}
    async with rig.here() as client:
        assert await rows_for(client, A | {"uuid": "a"}, alone) == rig.expected(A, A)
        assert await rows_for(client, B | {"uuid": "a"}) == rig.expected(B)
        assert await rows_for(client, alone) == rig.expected(B)


async def test_one_error_asks_for_every_uuid_that_has_gone(rig):
    alone = [{"type": "video", "uuid": name} for name in "abc"]
    async with rig.here(cache_bytes=3 * MIB) as client:
        await rows_for(client, A | {"uuid": "a"})
        await rows_for(client, B | {"uuid": "b"})
        with refused("media.uuid_unknown", "content[0] (video), messages[0].content[2]") as caught:
            await rows_for(client, *alone)
        assert "content[1]" not in caught.value.message
        assert await rows_for(client, A | alone[0], alone[1]) == rig.expected(A, B)


async def test_every_kind_of_media_can_be_recalled_on_a_real_model(qwen, files):
    pictures = [str(files.picture(seed)) for seed in range(4)]
    parts = [
        image(pictures[0]),
        video(files.clip()),
        {"type": "video", "video": pictures, "fps": 2},
        {"type": "video", "video": Frames(noise(0, 4, 64, 64), times=np.arange(4.0))},
    ]
    named = [part | {"uuid": str(number)} for number, part in enumerate(parts)]
    async with services.here(qwen.encoder, qwen.engine) as client:
        first = await client.chat(ask(*named)).result()
        alone = [{"type": part["type"], "uuid": part["uuid"]} for part in named]
        again = await client.chat(ask(*alone)).result()
        assert [each.content_key for each in again.handoff.items] == [
            each.content_key for each in first.handoff.items
        ]
        for rate in ({"fps": 2}, {}):  # as a caller that only takes the frames out would write it
            body = ask(parts[2] | {"video": None, "fps": None, "uuid": "2"} | rate)
            async with await client.encode(body | {"mm_processor_kwargs": {"fps": 2}}) as handoff:
                assert handoff.items[0].content_key == first.handoff.items[2].content_key
        with refused("request.invalid", "uuid has 5000 characters"):
            await client.encode(ask(parts[0] | {"uuid": "." * 5000}))
        options = {"mm_processor_kwargs": {"num_frames": 4, "fps": None}}
        other = await client.chat(ask(alone[1], **options)).result()
        assert differences(other, qwen.oracle.answer(ask(parts[1], **options))) == []
        with refused("media.uuid_unknown", "(image)"):
            await client.encode(ask({"type": "image", "uuid": "1"}))


class Site:
    """It serves `body` at any path, and answers conditional requests as web servers do."""

    def __init__(self, headers):
        self.headers, self.statuses, self.leads_to = headers, [], None
        self.put(A, version=0)

    def put(self, part, version):
        self.body = part["video"]
        self.facts = {"tag": f'"{version}"', "date": formatdate(1e9 + version, usegmt=True)}

    async def answer(self, asked):
        if self.leads_to and asked.path == "/":
            return web.Response(status=302, headers={"Location": self.leads_to})
        given = {name: value.format(**self.facts) for name, value in self.headers.items()}
        pairs = ("If-None-Match", "ETag"), ("If-Modified-Since", "Last-Modified")
        is_same = any(asked.headers.get(theirs, "") == given.get(ours) for theirs, ours in pairs)
        self.statuses.append(304 if is_same else 200)
        return web.Response(status=self.statuses[-1], body=self.body, headers=given)


@asynccontextmanager
async def serving(rig, headers):
    runner = web.ServerRunner(web.Server((site := Site(headers)).answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    host = join_address(*runner.addresses[0])
    try:
        async with counted(rig, allow_media_host=(host,)) as client:
            yield client, site, video(f"http://{host}/")
    finally:
        await runner.cleanup()


TAG, DATE = {"ETag": "{tag}"}, {"Last-Modified": "{date}"}


@pytest.mark.parametrize(
    ("headers", "second"),
    [
        (TAG, 304),
        (DATE, 304),
        (TAG | {"Cache-Control": "max-age=600"}, 304),
        (TAG | {"Cache-Control": "no-cache, immutable, max-age=600"}, 304),
        (TAG | {"Cache-Control": "immutable, max-age=600", "Age": "600"}, 304),
        (TAG | {"Cache-Control": "No-Store"}, 200),
        (TAG | {"Vary": "*"}, 200),
        (DATE | {"Date": "{date}"}, 200),  # it could change again within that second
        ({"Cache-Control": "max-age=soon", "Last-Modified": "never"}, 200),
        ({}, 200),
    ],
)
async def test_a_url_is_revalidated_so_that_a_change_is_seen(rig, headers, second):
    async with serving(rig, headers) as (client, site, part):
        for _ in range(2):
            assert await rows_for(client, part) == rig.expected(A)
        site.put(B, version=1)
        for _ in range(2):
            assert await rows_for(client, part) == rig.expected(B)
        await rows_for(client, part, cache_salt="another")
        assert site.statuses == [200, second, 200, second, 200]
        assert await client.came_by("download") == site.statuses.count(200) * SIZE
    assert rig.encoder.prepared == [1, 2, 2]


@pytest.mark.parametrize(
    "headers",
    [{"Cache-Control": "public, max-age=600"}, TAG | {"Cache-Control": "max-age=600, immutable"}],
)
async def test_a_server_that_promises_no_change_is_not_asked_meanwhile(rig, headers):
    async with serving(rig, headers) as (client, site, part):
        for _ in range(3):
            assert await rows_for(client, part) == rig.expected(A)
        assert site.statuses == [200]


async def test_a_file_that_is_replaced_by_an_older_one_is_seen(rig):
    handler = partial(SimpleHTTPRequestHandler, directory=rig.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        host = join_address(*site.server_address)
        async with counted(rig, allow_media_host=(host,)) as client:
            for part, modified in [(A, 1e9), (B, 9e8)]:
                (path := rig.folder / "clip").write_bytes(part["video"])
                os.utime(path, (modified, modified))
                for _ in range(2):
                    assert await rows_for(client, video(f"http://{host}/clip")) == rig.expected(
                        part
                    )
                assert await client.came_by("download") == SIZE
        site.shutdown()


async def test_a_redirect_to_another_file_with_the_same_tag_is_seen(rig):
    headers = TAG | {"Cache-Control": "max-age=600, immutable"}
    async with serving(rig, headers) as (client, site, part):
        site.leads_to = "/first"
        for _ in range(2):
            await rows_for(client, part)
        site.leads_to = "/second"
        site.put(B, version=0)
        assert await rows_for(client, part) == rig.expected(B)
        assert site.statuses == [200, 304, 200]


async def test_a_uuid_stands_for_a_download_without_asking_again(rig):
    async with serving(rig, {}) as (client, site, part):
        await rows_for(client, part | {"uuid": "a"})
        assert await rows_for(client, {"type": "video", "uuid": "a"}) == rig.expected(A)
        assert site.statuses == [200]
