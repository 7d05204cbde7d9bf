"""What needs an engine of its own: other families, bfloat16 and other transports."""

import numpy as np
import pytest
from vllm.distributed.ec_transfer import get_ec_transfer

from tests.support.chats import ask, image, video
from tests.vllm.bench import Bench, positions_of


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe"])
def test_a_qwen_family_is_right_pruned_and_not(model, files, family):
    own = model(family)
    requests = [files.mixed(video_pruning_rate=rate) for rate in (0, 0.5)]
    with Bench(own, skip_mm_profiling=False) as bench:
        assert bench.tower_parameters == []
        for request, expected in zip(requests, own.answers(*requests), strict=True):
            with own.client.encode(request) as handoff:
                cuts = range(1, len(expected.prompt), 9)
                assert bench.sweep(lambda own=handoff: bench.render(own), expected, cuts) == {}


def test_smolvlm_is_right_with_its_real_weights(model, files):
    smol = model("smolvlm")
    request = ask(video(files.clip()), "What is this?", mm_processor_kwargs={"num_frames": 2})
    given = {"max_model_len": 1024, "skip_mm_profiling": False}
    with Bench(smol, **given) as bench, smol.client.encode(request) as handoff:
        assert bench.tower_parameters == []
        run = bench.run(bench.render(handoff), cut=handoff.items[0].runs[1].offset + 7)
    assert run.differences(smol.oracle.answer(request)) == []


def test_positions_past_256_are_exact_in_bfloat16(model, files):
    half = model("qwen3_vl", "bfloat16")
    with Bench(half) as bench:
        for rate in (0, 0.5):
            parts = "x" * 301, video(files.clip(3, 128, 128)), image(files.picture())
            request = ask(*parts, video_pruning_rate=rate, max_tokens=2)
            with half.client.encode(request) as handoff:
                expected = positions_of(half.oracle.answer(request))
                start = handoff.items[0].runs[0].offset
                assert expected[:, start:].min() > 256
                for cut in range(start, len(handoff.token_ids)):
                    bench.forget()
                    steps = bench.run(bench.render(handoff, 2), cut).steps
                    np.testing.assert_array_equal(np.concatenate(steps, axis=1), expected)


@pytest.mark.parametrize("transport", ["bulk_socket", "grpc"])
def test_a_worker_can_be_held_to_a_transport(qwen, files, transport):
    request = files.mixed(video_pruning_rate=0.5)
    with Bench(qwen, intake={"transport": transport}) as bench, qwen.client.encode(request) as held:
        assert [each.name for each in get_ec_transfer()._fetcher._intake.receivers] == [transport]
        assert bench.run(bench.render(held)).differences(qwen.oracle.answer(request)) == []
