"""Large work is done on a thread, and small work on the loop, in the SDK and in prefill."""

import asyncio
import threading
from dataclasses import replace

import pytest

from mmhandoff.client import async_client, fetch
from mmhandoff.client.request import weight_of_body
from mmhandoff.core import Span, checked, wire
from mmhandoff.rpc.offload import LARGE
from tests.support.chats import ask, image
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.services import eventually
from tests.support.synthetic import recipe, request

SMALL, LONG = recipe(4), recipe(4096)


@pytest.fixture
def watch(monkeypatch):
    """For each call of a function, whether it ran on the loop's thread."""

    def watch(module, name):
        real, on_loop = getattr(module, name), []

        def noting(*args, **kwargs):
            on_loop.append(threading.current_thread() is threading.main_thread())
            return real(*args, **kwargs)

        monkeypatch.setattr(module, name, noting)
        return on_loop

    return watch


@pytest.mark.parametrize(("video", "is_small"), [(SMALL, True), (LONG, False)])
async def test_only_a_small_handoff_is_converted_and_checked_on_the_loop(
    rig, watch, video, is_small
):
    async with rig.here() as client:
        read = watch(wire, "from_proto")
        async with await client.encode(request(video)) as handoff:
            written, rules = watch(wire, "to_proto"), watch(checked, "violations")
            copies = watch(fetch, "_copied")
            await client.check(handoff)
            answer = await client.generate(handoff, request()).result()
            await client.fetch(handoff)
    assert answer.token_ids == rig.expected(video)
    assert (read, rules) == ([is_small] * 3, [is_small] * 3)
    assert (written, copies) == ([is_small] * 2, [is_small])


async def test_a_short_prompt_is_large_if_its_rows_or_runs_are(rig, watch):
    async with rig.here() as client:
        async with await client.encode(request(recipe(256))) as leased:
            inline = await client.fetch(leased)
        written, read = watch(wire, "to_proto"), watch(wire, "from_proto")
        await client.check(leased)
        await client.check(inline)
        await client.check(replace(leased, extensions={"x": b"\xc6\0\2\0\0" + bytes(2 << 16)}))
        with refused("runs.unordered"):
            await client.check(edit(leased, "items.0.runs", (Span(1, 1),) * 200))
    assert written == read == [True, False, False, False]


async def test_other_calls_are_served_while_a_large_fetch_is_copied(rig, monkeypatch):
    real, has_begun, may_end = fetch._copied, threading.Event(), threading.Event()

    def gated(array):
        has_begun.set()
        assert may_end.wait(30)
        return real(array)

    monkeypatch.setattr(fetch, "_copied", gated)
    async with rig.here() as client, await client.encode(request(LONG)) as handoff:
        fetching = asyncio.create_task(client.fetch(handoff))
        await eventually(has_begun.is_set)
        await rig.answers(client, SMALL)
        may_end.set()
        answer = await client.generate(await fetching, request()).result()
    assert (answer.token_ids, answer.timings["transport"]) == (rig.expected(LONG), "inline")


async def test_a_file_is_read_on_a_thread_however_small(rig, watch, tmp_path):
    (path := tmp_path / "video").write_bytes(SMALL["video"])
    reads = watch(async_client, "read_chat")
    async with rig.here() as client:
        for source in (SMALL["video"], path, str(path), {"url": path.as_uri()}):
            answer = await client.chat(request({"type": "video", "video": source})).result()
            assert answer.token_ids == rig.expected(SMALL)
    assert reads == [True, False, False, False]


def test_a_body_is_large_by_its_text_its_media_or_its_number_of_values():
    endless = []
    endless.append(endless)
    assert weight_of_body(ask("What?", image("data:,x"), image("https://127.0.0.1/x"))) < LARGE
    for body in (ask("x" * LARGE), ask(image("data:," + "x" * LARGE)), ask(*"x" * 999), endless):
        assert weight_of_body(body) >= LARGE
