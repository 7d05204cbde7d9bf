"""Gemma attends both ways inside an image, so no chunk or prefix hit may end there."""

import pytest

from mmhandoff.core import CheckedHandoff
from tests.support.chats import ask, audio, image, video
from tests.support.cuts import Case
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import here

GEMMAS = ["gemma3", pytest.param("gemma4", marks=pytest.mark.slow)]


def two_images(files, **fields):
    return ask("Compare:", image(files.picture(0)), image(files.picture(1)), "them", **fields)


def cut_anywhere(monkeypatch):
    monkeypatch.setattr(CheckedHandoff, "nearest_cuts", lambda _, index: (index, index))


@pytest.mark.parametrize("model_type", GEMMAS)
async def test_every_cut_is_right_or_refused_and_each_refused_one_would_be_wrong(
    tiny, files, model_type, monkeypatch
):
    case = await Case.of(tiny(model_type), two_images(files))
    runs = [run for item in case.checked.handoff.items for run in item.runs]
    inside = {cut: run for run in runs for cut in range(run.offset + 1, run.stop)}
    for cut in range(1, case.checked.num_tokens):
        if run := inside.get(cut):
            with refused("window.inside_run", f"{run.offset} or {run.stop}"):
                case.cut_at(cut)
        else:
            assert case.agrees(case.cut_at(cut))
    cut_anywhere(monkeypatch)
    halves = [run.offset + run.length // 2 for run in runs]
    assert [cut for cut in halves if case.agrees(case.cut_at(cut))] == []


@pytest.mark.parametrize("model_type", GEMMAS)
async def test_an_engine_that_cuts_anywhere_answers_wrongly(tiny, files, model_type, monkeypatch):
    model, request = tiny(model_type), two_images(files)
    expected = model.oracle.answer(request)
    async with here(model.encoder, model.new_engine(chunk_tokens=8)) as client:
        right = await client.chat(request).result()
        cut_anywhere(monkeypatch)
        wrong = await client.chat(request).result()
    assert right.handoff.version.required_features == ("gridless", "uncuttable_runs")
    assert differences(right, expected) == []
    assert "logprobs" in differences(wrong, expected)


async def test_a_chunk_ends_before_a_run_unless_that_would_leave_it_empty(tiny, files):
    model = tiny("gemma3")
    case, engine = await Case.of(model, two_images(files)), model.new_engine(chunk_tokens=8)
    windows = {(each.start, each.stop) for each in engine._windows(case.checked, 0)}
    runs = {(run.offset, run.stop) for item in case.checked.handoff.items for run in item.runs}
    assert {(start, stop) for start, stop in windows if stop - start > 8} == runs


async def test_audio_beside_such_runs_can_be_cut(tiny, files):
    parts = video(files.clip(count=8, rate=4)), audio(files.sound())
    case = await Case.of(tiny("gemma4"), ask(*parts))
    frame, sound = (item.runs[0] for item in case.checked.handoff.items)
    assert case.checked.nearest_cuts(frame.offset + 1) == (frame.offset, frame.stop)
    assert case.agrees(case.cut_at(sound.offset + 1, sound.stop - 1))
