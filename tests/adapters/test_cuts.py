"""However a prompt is cut, the answer is that of transformers on the uncut prompt."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from mmhandoff.adapters.transformers.prefix_cache import PrefixCache
from mmhandoff.core import CheckedHandoff
from tests.support.chats import ask, image, video
from tests.support.cuts import Case
from tests.support.oracle import TOLERANCE, differences
from tests.support.services import here

# Deepstack and timestamps; a time axis in one run; and recurrent layers.
DESIGNS = [
    "qwen3_vl",
    *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen2_5_vl", "qwen3_5")),
]
RATES = [0, 0.6]


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("family", DESIGNS)
async def test_every_single_cut(tiny, files, family, rate):
    case = await Case.of(tiny(family), files.mixed(video_pruning_rate=rate))
    cuts = range(1, case.checked.num_tokens)
    assert [cut for cut in cuts if not case.agrees(case.cut_at(cut))] == []


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("family", DESIGNS)
async def test_every_chunk_size(tiny, files, family, rate):
    case = await Case.of(tiny(family), files.mixed(video_pruning_rate=rate))
    engine = case.model.new_engine()
    for size in range(1, case.checked.num_tokens + 2):
        engine.chunk_tokens = size
        assert case.agrees((await case.through(engine))[0]), size


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("family", DESIGNS[:2])
async def test_every_prefix_hit_length(tiny, files, family, rate):
    case = await Case.of(tiny(family), files.mixed(video_pruning_rate=rate))
    engine, length = case.model.new_engine(prefix_cache_bytes=1 << 30), case.checked.num_tokens
    await case.through(engine)
    token_bytes = engine._prefixes.num_bytes // length
    for hit in range(length + 1):
        engine._prefixes = PrefixCache(hit * token_bytes)  # room for just this much of the prompt
        assert (await case.through(engine))[1] == 0
        steps, cached_tokens = await case.through(engine)
        assert cached_tokens == min(hit, length - 1)
        assert case.agrees(steps), hit


async def test_the_comparison_catches_the_faults_that_happen_at_a_cut(qwen, files):
    case = await Case.of(qwen, files.mixed())
    cut = case.checked.handoff.items[0].runs[1].offset + 2

    def as_text(window):
        positions = np.tile(window.positions[0, 0] + np.arange(window.stop - window.start), (3, 1))
        return replace(window, positions=positions) if window.start else window

    def rows_from_zero(window):
        first, *rest = window.placements
        again = first._replace(rows=slice(0, first.rows.stop - first.rows.start))
        return replace(window, placements=(again, *rest))

    assert case.agrees(case.cut_at(cut))
    assert not case.agrees(case.cut_at(cut, spoil=as_text))
    assert not case.agrees(case.cut_at(cut, spoil=rows_from_zero))
    case.rows = [np.where(np.arange(256) < 64, rows, 0) for rows in case.rows]  # no deepstack
    assert not case.agrees(case.cut_at(cut))


async def test_nine_tokens_padded_to_sixteen_go_through_a_real_forward_pass(qwen, files):
    request = ask("x", image(files.picture(0, 1280, 1280)))
    request["messages"][0]["content"][0]["text"] *= 1658 - len(qwen.oracle.answer(request).prompt)
    case = await Case.of(qwen, request)
    assert case.checked.num_tokens == 1657

    def padded(window):
        if window.start:
            window = case.checked.window(1648, 1657, pad_to=16)
            assert window.gather(case.rows).shape == (4, 16, 64)
            assert 0 < window.media_mask.sum() < 9
        return window

    # The padding has entered the cache, so only the first token is compared.
    (token, logprob), _ = case.cut_at(1648, spoil=padded)
    assert token == case.expected.token_ids[0]
    assert logprob == pytest.approx(case.expected.logprobs[0], abs=TOLERANCE)


async def test_the_delta_reaches_every_decode_step(qwen, files, monkeypatch):
    request = ask(image(files.picture(0, 448, 448)), max_tokens=6)
    expected = qwen.oracle.answer(request)
    async with here(qwen.encoder, qwen.engine) as client:
        answer = await client.chat(request).result()
        monkeypatch.setattr(
            CheckedHandoff, "decode_positions", lambda _, start, stop: np.full((3, 1), start)
        )
        without_delta = await client.chat(request).result()
    assert answer.handoff.mrope.delta == -182
    assert differences(answer, expected) == []
    assert "logprobs" in differences(without_delta, expected)


async def test_concurrent_requests_take_turns_chunk_by_chunk(qwen, files):
    cases = [await Case.of(qwen, ask(video(files.clip(seed)))) for seed in (0, 1)]
    engine, order = qwen.new_engine(chunk_tokens=8), []
    prefill = engine._language.prefill

    def recording(cache, window, inputs):
        order.append(window.start)
        return prefill(cache, window, inputs)

    engine._language.prefill = recording
    results = await asyncio.gather(*(case.through(engine) for case in cases))
    assert order == [start for start in range(0, cases[0].checked.num_tokens, 8) for _ in cases]
    assert all(case.agrees(steps) for case, (steps, _) in zip(cases, results, strict=True))


async def test_a_hit_stops_at_a_different_image_or_salt_and_skips_its_rows(qwen, files):
    def request(seed, question, **fields):
        return ask("Compare:", image(files.picture(seed)), question, **fields)

    requests = [request(0, "a"), request(0, "b"), request(1, "a"), request(0, "a", cache_salt="x")]
    async with here(qwen.encoder, qwen.new_engine(prefix_cache_bytes=1 << 30)) as client:
        answers = [await client.chat(each).result() for each in requests]
        assert (await client.prefill_info()).prefix_reuse
    [run] = answers[0].handoff.items[0].runs
    assert [each.usage.cached_tokens for each in answers] == [0, run.stop + 1, run.offset, 0]
    assert [each.usage.fetched_bytes // 1024 for each in answers] == [6, 0, 6, 6]
    for answer, each in zip(answers, requests, strict=True):
        assert differences(answer, qwen.oracle.answer(each)) == []


async def test_a_hit_inside_a_video_fetches_only_the_rest(qwen, files):
    request = ask(video(files.clip()))
    async with here(qwen.encoder, qwen.new_engine(prefix_cache_bytes=28 * 1280)) as client:
        first, second = [await client.chat(request).result() for _ in range(2)]
    pads = [index for run in first.handoff.items[0].runs for index in range(run.offset, run.stop)]
    assert second.usage.cached_tokens == 28
    assert {27, 28} <= set(pads)
    assert second.usage.fetched_bytes == 1024 * sum(index >= 28 for index in pads)
    assert differences(second, qwen.oracle.answer(request)) == []
