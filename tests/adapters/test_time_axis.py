"""Qwen2's time offsets are worked out apart from the model's positions, to check them."""

import pytest

from mmhandoff.client import Frames
from tests.support.chats import ask, noise, video
from tests.support.refusals import refused
from tests.support.services import here


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
async def test_a_model_that_misplaces_time_is_caught(tiny, files, monkeypatch, family):
    encoder = tiny(family).new_encoder()
    model = encoder._model.model
    positions = model.get_vision_position_ids

    def frozen(start, grid, temporal_merge, spatial_merge, *_, **__):
        """Time stands still, as when a step of half a second is cast to an integer."""
        return positions(start, grid, temporal_merge, spatial_merge, 0)

    monkeypatch.setattr(model, "get_vision_position_ids", frozen)
    async with here(encoder) as client:
        with refused("mrope.position_mismatch"):
            await client.encode(ask(video(files.clip()), mm_processor_kwargs={"fps": 4}))


async def test_offsets_round_as_the_models_do_at_any_rate(tiny):
    pixels = noise(0, 120, 32, 32)
    async with here(tiny("qwen2_5_vl").encoder) as client:
        for fps in (0.1, 0.3, 1.2, 2.4, 3, 5, 6, 7, 12, 20, 24000 / 1001, 30000 / 1001, 60):
            frames = Frames(pixels, indices=range(120), fps=fps, total_frames=120)
            async with await client.encode(ask({"type": "video", "video": frames})) as handoff:
                offsets = [group.time_offset for group in handoff.items[0].groups]
            exact = [2 * 2 * step / fps for step in range(60)]
            assert all(-1e-3 < want - got < 1.001 for want, got in zip(exact, offsets, strict=True))
