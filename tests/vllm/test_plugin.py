"""The model plug-in and the connector, against transformers in one process."""

from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

from mmhandoff.adapters.vllm.plugin import POSITIONS
from mmhandoff.core import Grid, TensorHandle
from mmhandoff.core.positions import with_implied_positions
from tests.support.chats import ask, image, video
from tests.support.layouts import edit
from tests.support.oracle import TOLERANCE
from tests.support.refusals import refused
from tests.vllm.bench import Bench, Run

PRUNING = pytest.mark.parametrize("rate", [0, 0.5])


@pytest.fixture(scope="module")
def bench(qwen):
    with Bench(qwen, skip_mm_profiling=False) as running:
        running.room_at_start = running.module._room_for_rows.shape
        yield running


def test_the_worker_has_no_tower_and_keeps_room_for_rows_until_they_come(bench, qwen, files):
    assert bench.tower_parameters == []
    handoff = qwen.inline(ask(image(files.picture())))
    num_rows = bench.scheduler.encoder_cache_manager.cache_size
    assert bench.room_at_start == (num_rows, handoff.items[0].rows.array().shape[1])
    bench.forget()
    bench.run(bench.render(handoff))
    assert bench.module._room_for_rows is None


def test_raw_media_fails_alone_where_there_is_no_tower(bench, qwen, files):
    request = ask(image(files.picture()))
    prompt = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>",
        "multi_modal_data": {"image": Image.open(files.picture())},
    }

    def send_raw_media():
        with pytest.raises(VLLMValidationError, match="At most 0 image"):
            bench.engine.renderer.render_cmpl([prompt])

    run = bench.run(bench.render(qwen.inline(request)), meanwhile=send_raw_media)
    assert run.differences(qwen.oracle.answer(request)) == []


def test_deepstack_rows_are_added_once_though_a_step_replays_a_graph(bench, qwen, files):
    """A CUDA graph is captured while there are no rows to clear, so a replay clears none."""
    request, module = ask(image(files.picture())), bench.module
    expected, counts = qwen.oracle.answer(request), []

    def as_at_capture(*_):
        counts.append(module.deepstack_input_embeds_num_tokens)
        module.deepstack_input_embeds_num_tokens = 0

    def as_before(*_):
        module.deepstack_input_embeds_num_tokens = counts[-1]

    def run():
        bench.forget()
        name = bench.add(bench.render(handoff))
        bench.compute(handoff.items[0].runs[0].stop - 1)
        with (
            module.register_forward_pre_hook(as_at_capture),
            module.register_forward_hook(as_before),
        ):
            bench.compute(1)
        assert counts[-1] == 1
        return Run(output=bench.finish()[name]).logprobs

    handoff = qwen.inline(request)
    assert run() == pytest.approx(expected.logprobs, abs=TOLERANCE)
    stock_method = Qwen3VLForConditionalGeneration.embed_input_ids
    with patch.object(type(module), "embed_input_ids", stock_method):
        assert run() != pytest.approx(expected.logprobs, abs=TOLERANCE)


@PRUNING
def test_several_items_are_right_at_every_cut(bench, qwen, files, rate):
    request = files.mixed(video_pruning_rate=rate, max_tokens=2)
    expected = qwen.oracle.answer(request)
    with qwen.client.encode(request) as handoff:
        assert (handoff.items[0].retention_mask is not None) == bool(rate)
        cuts = range(1, len(expected.prompt))
        assert bench.sweep(lambda: bench.render(handoff, 2), expected, cuts) == {}


@PRUNING
def test_rows_may_come_in_the_request(bench, qwen, files, rate):
    request = files.mixed(video_pruning_rate=rate)
    run = bench.run(bench.render(qwen.inline(request)))
    assert run.differences(qwen.oracle.answer(request)) == []


def test_a_prompt_with_no_media_is_right(bench, qwen):
    request = ask("What is")
    assert (
        bench.run(bench.render(qwen.inline(request))).differences(qwen.oracle.answer(request)) == []
    )


def test_the_comparison_catches_wrong_positions_and_rows(bench, qwen, files):
    request = ask(video(files.clip()))
    handoff, expected = qwen.inline(request), qwen.oracle.answer(request)
    run = handoff.items[0].runs[1]
    rendered = bench.render(handoff)
    positions = rendered[0]["mm_kwargs"]["video"][0][POSITIONS].data
    positions[1:, run.offset : run.stop] = positions[0, run.offset]
    bench.forget()
    assert {"positions", "logprobs"} <= set(bench.run(rendered).differences(expected))

    bench.forget()
    rows = handoff.items[0].rows.array()
    shallow = TensorHandle.inline(np.where(np.arange(256) < 192, rows, 0))
    differences = bench.run(bench.render(edit(handoff, "items.0.rows", shallow))).differences(
        expected
    )
    assert "logprobs" in differences
    assert "positions" not in differences


@PRUNING
def test_a_prefix_hit_may_end_in_a_video_or_cover_it(bench, qwen, files, rate):
    request = ask(video(files.clip(3, 128, 128)), image(files.picture()), "them" * 40)
    request |= {"mm_processor_kwargs": {"fps": 4}, "video_pruning_rate": rate}
    expected = qwen.oracle.answer(request)
    with qwen.client.encode(request) as handoff:
        runs, hits = handoff.items[0].runs, range(32, len(expected.prompt) - 1, 32)
        assert any(run.offset < hit < run.stop for run in runs for hit in hits)
        assert hits[-1] > runs[-1].stop
        for hit in hits:
            bench.forget()
            name = bench.add(bench.render(handoff))
            bench.compute(hit + 1)
            bench.engine.abort_request([name])
            bench.forget_rows()
            run = bench.run(bench.render(handoff))
            assert (run.cached_tokens, run.differences(expected)) == (hit, [])


@PRUNING
@pytest.mark.parametrize("is_leased", [True, False])
def test_a_preempted_request_resumes_with_no_lease_and_no_cache(
    bench, qwen, files, rate, is_leased
):
    request = files.mixed(video_pruning_rate=rate, max_tokens=8)
    expected = qwen.oracle.answer(request)
    with qwen.client.encode(request) as leased:

        def preempt():
            qwen.client.release(leased)
            bench.compute()
            bench.compute()
            assert bench.engine.reset_prefix_cache(reset_running_requests=True)
            bench.engine.reset_encoder_cache()

        bench.forget()
        handoff = leased if is_leased else qwen.client.fetch(leased)
        run = bench.run(bench.render(handoff, 8), meanwhile=preempt)
    assert run.steps[3].shape[1] == len(expected.prompt) + 3
    assert run.differences(expected) == []


def test_the_same_ids_and_rows_at_other_positions_share_no_kv(bench, qwen, files):
    request = ask(image(files.picture(0, 256, 128)), "them" * 60)
    with qwen.client.encode(request) as handoff:
        turned = edit(handoff, "items.0.grid", lambda grid: Grid(1, grid.w, grid.h))
        bench.forget()
        bench.run(bench.render(with_implied_positions(turned)))
        first, again = (bench.run(bench.render(handoff)) for _ in range(2))
    assert (first.cached_tokens, first.differences(qwen.oracle.answer(request))) == (0, [])
    assert again.cached_tokens >= 64


def test_inline_rows_under_a_borrowed_content_key_poison_nothing(bench, qwen, files):
    request = ask(image(files.picture(0, 256, 128)), "them" * 60)
    expected = qwen.oracle.answer(request)
    with qwen.client.encode(request) as leased:
        inline = qwen.client.fetch(leased)
        forged = edit(inline, "items.0.rows", lambda rows: TensorHandle.inline(rows.array()[::-1]))
        bench.forget()
        assert "logprobs" in bench.run(bench.render(forged)).differences(expected)
        for handoff in (leased, inline):
            run = bench.run(bench.render(handoff))
            assert (run.cached_tokens, run.differences(expected)) == (0, [])


@pytest.mark.parametrize("has_image", [True, False])
def test_the_cache_salt_keeps_callers_apart(bench, qwen, files, has_image):
    parts = ["them" * 60, *[image(files.picture())] * has_image]
    bench.forget()
    hits = [
        bench.run(bench.render(qwen.inline(ask(*parts, cache_salt=salt)))).cached_tokens > 0
        for salt in ("a", "b", "", "a")
    ]
    assert hits == [False, False, False, True]


def test_a_handoff_that_would_kill_the_engine_never_reaches_it(bench, qwen, files):
    handoff = qwen.inline(ask(image(files.picture())))
    narrow = TensorHandle.inline(handoff.items[0].rows.array()[:, :64])
    with refused("rows.width_mismatch"):
        bench.render(edit(handoff, "items.0.rows", narrow))
    with refused("model.mismatch"):
        bench.render(edit(handoff, "model.vision_digest", "other"))
    with refused("limit.prompt_tokens", "max_model_len"):
        bench.render(qwen.inline(ask("x " * 2048)))
