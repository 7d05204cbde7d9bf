"""The sweep of docs/vllm.md: one video, cut at every token, pruned by us and by vLLM."""

from collections import Counter

import pytest
from transformers.video_utils import load_video
from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager

from mmhandoff.adapters.vllm import engine_args
from mmhandoff.adapters.vllm.plugin import ROWS
from tests.support.chats import ask, video
from tests.support.services import ROOT
from tests.vllm.bench import Bench, greedy, stock

OPTIONS = {"fps": 4}


def count(bench, render_anew, expected, cuts):
    """A row of the page's table: how many cuts were right, were wrong, and raised."""
    assert bench.run(render_anew()).differences(expected) == []  # uncut, so the sweep is fair
    counts = Counter()
    for cut in cuts:
        try:
            found = bench.sweep(render_anew, expected, [cut])
            counts["wrong" if found else "right"] += 1
            assert not found or "positions" in found[cut]
        except (IndexError, RuntimeError):
            counts["raised"] += 1
    return f"| {len(cuts)} | {counts['right']} | {counts['wrong']} | {counts['raised']} |"


def own_processing(bench, qwen, path):
    """vLLM's processor and vision tower, on the frames that transformers decodes."""
    frames, metadata = load_video(str(path), backend="pyav")
    facts = {name: getattr(metadata, name) for name in ("fps", "duration", "total_num_frames")}
    facts |= {"frames_indices": list(range(len(frames))), "do_sample_frames": True}
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What"}]}]
    prompt = {
        "prompt": qwen.oracle.processor.apply_chat_template(messages, add_generation_prompt=True),
        "multi_modal_data": {"video": (frames, facts)},
        "mm_processor_kwargs": OPTIONS,
    }
    return bench.engine.renderer.render_cmpl([prompt])[0], greedy(2)


def test_an_engine_that_keeps_its_tower_takes_raw_media_and_handoffs(qwen, files):
    path = files.clip(3, 128, 128)
    request = ask(video(path), "What", mm_processor_kwargs=OPTIONS, max_tokens=2)
    with Bench(qwen, engine_args) as bench:
        assert bench.tower_parameters
        for rendered in (own_processing(bench, qwen, path), bench.render(qwen.inline(request), 2)):
            assert bench.run(rendered).differences(qwen.oracle.answer(request)) == []

        graphs = EncoderCudaGraphManager(bench.engine.vllm_config, "cpu", None, bench.module)
        assert not graphs.supports_batch("video", {ROWS: None})


@pytest.mark.parametrize(
    ("row", "rate"),
    [
        ("mmhandoff, not pruned", 0),
        ("mmhandoff, pruned by the encoder", 0.5),
        ("vLLM alone, not pruned", 0),
        ("vLLM alone, with its own pruning", 0.5),
    ],
)
def test_the_counts_in_the_manual_are_those_measured(qwen, files, row, rate):
    path = files.clip(3, 128, 128)
    request = ask(video(path), "What", mm_processor_kwargs=OPTIONS, video_pruning_rate=rate)
    expected = qwen.oracle.answer(request | {"max_tokens": 2})
    cuts = range(1, len(expected.prompt))
    if row.startswith("mmhandoff"):
        with Bench(qwen) as bench, qwen.client.encode(request) as handoff:
            counts = count(bench, lambda: bench.render(handoff, 2), expected, cuts)
        assert counts.endswith("| 0 | 0 |")
    else:
        alone = {"ec_transfer_config": None, "video_pruning_rate": rate, "mm_processor_cache_gb": 0}
        with Bench(qwen, **stock(qwen), **alone) as bench:
            rendered = own_processing(bench, qwen, path)
            counts = count(bench, lambda: rendered, expected, cuts)
    assert f"| {row} {counts}" in (ROOT / "docs/vllm.md").read_text().splitlines()
