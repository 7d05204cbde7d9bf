"""A request's log line explains it, however it ended."""

import asyncio
import logging

import pytest

from tests.support import pieces
from tests.support.refusals import refused
from tests.support.rig import Rig
from tests.support.services import eventually
from tests.support.sharing import at_home, fleet
from tests.support.synthetic import NUM_TOKENS, recipe, request

ROW_BYTES = 64 * 2
VIDEO = recipe(256, 4, filler="." * 300_000)
FILE_BYTES = len(VIDEO["video"])


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, 64, encoder=pieces.Encoder)


@pytest.fixture
def logged(caplog):
    """The facts of a method's `number`th line. A service may write it after its caller has left."""
    caplog.set_level(logging.INFO, "mmhandoff")

    async def line(method, number=1):
        await eventually(lambda: caplog.messages.count(method) >= number)
        return [each.facts for each in caplog.records if each.msg == method][number - 1]

    return line


def stages(line):
    marks = ("first_token_ms", "longest_gap_ms")
    return {name[:-3]: ms for name, ms in line.items() if name[-3:] == "_ms" and name not in marks}


def counts(line):
    return {name: value for name, value in line.items() if name != "ms" and name[-3:] != "_ms"}


def assert_accounted_for(line):
    """Each figure is rounded to 0.1 ms."""
    assert min(stages(line).values()) >= 0
    assert sum(stages(line).values()) <= line["ms"] + 0.1 * len(stages(line))


async def test_an_encode_tells_what_was_sent_and_what_was_cached(rig, logged):
    async with rig.here() as client:
        for _ in range(2):
            await client.encode(request(VIDEO))
    both = {"code": "OK", "other_requests": 0, "items": 1, "prompt_tokens": 1026}
    both["row_bytes"] = 1024 * ROW_BYTES
    cold, warm = await logged("Encode"), await logged("Encode", 2)
    assert counts(cold) == both | {"items_miss": 1, "file_bytes_upload": FILE_BYTES}
    assert counts(warm) == both | {"items_hit": 1, "file_bytes_cache": FILE_BYTES}
    assert list(stages(cold)) == ["upload", "process", "layout", "reserve", "vision"]
    assert_accounted_for(cold)


async def test_a_file_that_a_request_has_twice_counts_once_as_not_uploaded(rig, logged):
    async with rig.here() as client:
        await client.encode(request(VIDEO, VIDEO, VIDEO))
    line = await logged("Encode")
    assert (line["file_bytes_upload"], line["file_bytes_cache"]) == (FILE_BYTES, 2 * FILE_BYTES)


async def test_a_generate_has_the_stages_and_sizes_that_its_caller_is_told(rig, logged):
    async with rig.here("grpc") as client:
        handoff = (await client.encode(request(VIDEO))).handoff
        answer = await client.generate(handoff, request(n=2)).result()
    line = await logged("Generate")
    assert counts(line) == {
        "code": "OK",
        "other_requests": 0,
        "items": 1,
        "prompt_tokens": 1026,
        "cached_tokens": 0,
        "completion_tokens": 2 * NUM_TOKENS,
        "fetched_bytes": 2 * 1024 * ROW_BYTES,
        "transport": "grpc",
    }
    told = {name[:-3]: ms for name, ms in answer.timings.items() if name != "transport"}
    assert stages(line) == pytest.approx(told, abs=0.051)
    assert line["prefill_ms"] <= line["first_token_ms"] <= line["ms"]
    assert line["longest_gap_ms"] <= line["ms"]


async def test_an_encode_that_is_cancelled_in_the_tower_says_so(rig, logged):
    gate = rig.encoder.gate(0, 0)
    async with rig.here() as client:
        call = asyncio.create_task(client.encode(request(VIDEO)))
        await eventually(lambda: rig.encoder.batches)
        call.cancel()
        line = await logged("Encode")
        gate.set()
    assert (line["code"], line["stage"], line["items_miss"]) == ("CANCELLED", "vision", 1)
    assert list(stages(line)) == ["upload", "process", "layout", "reserve", "vision"]
    assert_accounted_for(line)


async def test_an_encode_that_finds_no_room_names_the_stage_and_the_rule(rig, logged):
    async with rig.here(max_held_bytes=1536 * ROW_BYTES, reserve_seconds=0.05) as client:
        await client.encode(request(VIDEO))
        with refused("overload.held_bytes"):
            await client.encode(request(recipe(256, 4, seed=1)))
    line = await logged("Encode", 2)
    assert (line["rule"], line["stage"]) == ("overload.held_bytes", "reserve")
    assert line["reserve_ms"] >= 49
    assert line["row_bytes"] == 1024 * ROW_BYTES


async def test_a_generate_that_is_given_up_on_tells_a_wait_for_rows_from_prefill(rig, logged):
    gate = rig.encoder.gate(0, 2)
    async with rig.here() as client:
        async with client.chat(request(VIDEO)) as stream:
            waiting = asyncio.create_task(stream.result())
            await eventually(lambda: rig.engine.num_windows == 512 // 64)
            await asyncio.sleep(0.05)
            waiting.cancel()
        line = await logged("Generate")
        gate.set()
    assert (line["code"], line["stage"]) == ("CANCELLED", "rows")
    assert line["rows_ms"] >= 49
    assert line["fetched_bytes"] == 512 * ROW_BYTES
    assert "first_token_ms" not in line
    assert_accounted_for(line)


async def test_a_generate_that_fails_while_decoding_keeps_what_came_before(rig, logged):
    rig.engine.arguments = {"fail_with": "engine.failed"}
    async with rig.here() as client:
        with refused("engine.failed"):
            await client.chat(request(VIDEO)).result()
    line = await logged("Generate")
    assert (line["stage"], line["completion_tokens"]) == ("decode", 1)
    assert {"check", "prefill", "fetch", "decode"} <= stages(line).keys()
    assert_accounted_for(line)


@pytest.mark.parametrize(("damaged", "rule"), [(None, None), (3, "media.damaged")])
async def test_the_tower_work_after_an_early_handoff_has_its_own_line(rig, logged, damaged, rule):
    gate = rig.encoder.decode_gate(0, 0)
    async with rig.here() as client:
        await client.encode(request(recipe(256, 4, damaged=damaged)), early=True)
        assert (await logged("Encode"))["items_pending"] == 1
        await asyncio.sleep(0.05)
        gate.set()
        line = await logged("Rows")
    assert (line["code"] == "OK", line.get("rule"), line["items"]) == (not rule, rule, 1)
    assert line["ms"] >= 49


async def test_a_peer_logs_its_share_of_a_request(rig, logged):
    async with fleet(rig, {}, {}) as client:
        addresses = list(client.pages)
        await rig.answers(client, *(next(at_home(each, addresses)) for each in addresses))
    lead, peer = await logged("Encode"), await logged("Assist")
    assert (lead["items_miss"], lead["items_peer"]) == (1, 1)
    assert (peer["code"], peer["items_miss"], peer["row_bytes"]) == ("OK", 1, 256 * ROW_BYTES)
    assert_accounted_for(peer)
