"""SmolVLM2 with its real weights, through separate processes, against transformers."""

import numpy as np
import pytest
import torch

from mmhandoff.cli.options import DEFAULT_MODEL
from mmhandoff.client import AsyncClient, Frames
from mmhandoff.core import TensorHandle
from mmhandoff.diagnostics.samples import draw_clip
from tests.support import services
from tests.support.chats import ask, image, noise, turn, video
from tests.support.layouts import edit
from tests.support.oracle import Oracle, differences
from tests.support.refusals import refused

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def oracle():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield Oracle(DEFAULT_MODEL)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
async def client(oracle):
    flags = ["--chunk-tokens=100"]
    with services.both(DEFAULT_MODEL, "--device=cpu", prefill_flags=flags, threads=2) as addresses:
        async with AsyncClient(**addresses) as client:
            yield client


@pytest.fixture(scope="module")
def circle(tmp_path_factory):
    draw_clip(path := tmp_path_factory.mktemp("sample") / "circle.mp4")
    return path


async def test_a_video_matches_and_is_understood(client, oracle, circle):
    request = ask(
        video(circle), "What colour is the circle?", max_tokens=24, mm_processor_kwargs={"fps": 0.5}
    )
    answer, expected = await client.chat(request).result(), oracle.answer(request)
    assert differences(answer, expected) == []
    assert "red" in answer.text.lower()
    assert answer.finish_reason == "stop"
    assert answer.handoff.mrope is None
    assert [group.timestamp for group in answer.handoff.items[0].groups] == [0, 95 / 24]

    # The control: the same frames in the other order.
    async with await client.encode(request) as leased:
        handoff = await client.fetch(leased)
    swapped = TensorHandle.inline(np.roll(handoff.items[0].rows.array(), 64, axis=0))
    wrong = await client.generate(edit(handoff, "items.0.rows", swapped), request).result()
    assert "logprobs" in differences(wrong, expected)


async def test_a_tiled_image_has_several_runs_and_matches(client, oracle, files):
    options = {"size": {"longest_edge": 1024}}
    request = ask(image(files.picture(0, 200, 90)), "What is it?", mm_processor_kwargs=options)
    answer = await client.chat(request).result()
    assert differences(answer, oracle.answer(request)) == []
    [item] = answer.handoff.items
    assert [run.length for run in item.runs] == [64] * 3
    tags = [answer.handoff.token_ids[offset] for offset in item.special_token_offsets]
    fake = "<fake_token_around_image>"
    assert oracle.processor.decode(tags) == (
        f"{fake}<row_1_col_1>{fake}<row_1_col_2>{fake}<global-img>{fake}"
    )


async def test_a_mix_over_several_turns_matches(client, oracle, files, circle):
    request = {
        "messages": [
            turn("user", video(circle), "Remember this."),
            turn("assistant", "I will."),
            turn("user", image(files.picture()), "Is it the same?"),
        ],
        "max_tokens": 4,
        "mm_processor_kwargs": {"num_frames": 1, "do_image_splitting": False},
    }
    answer = await client.chat(request).result()
    assert differences(answer, oracle.smolvlm_mix(request)) == []


async def test_text_alone_matches_and_reuses_its_prefix(client, oracle):
    request = {"messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 6}
    first, second = [await client.chat(request).result() for _ in range(2)]
    expected = oracle.answer(request)
    assert differences(first, expected) == differences(second, expected) == []
    assert second.usage.cached_tokens == second.usage.prompt_tokens - 1


async def test_typed_placeholders_stay_text(client, oracle, files):
    typed = "<image> <video> <end_of_utterance> <global-img> <row_1_col_1>"
    request = ask(typed, image(files.picture()), mm_processor_kwargs={"do_image_splitting": False})
    async with await client.encode(request, early=True) as handoff:
        [run] = handoff.items[0].runs
    text = oracle.processor.decode(handoff.token_ids[: run.offset], skip_special_tokens=True)
    assert text == f"User: {typed}"


async def test_sampled_frames_need_the_sources_length_which_the_prompt_states(client, oracle):
    def request(**facts):
        return ask(
            {"type": "video", "video": Frames(noise(0, 2, 32, 32), times=[1, 61.5], **facts)}
        )

    with refused("frames.length_missing", "duration"):
        await client.encode(request())
    async with await client.encode(request(duration=75), early=True) as handoff:
        prompt = oracle.processor.decode(handoff.token_ids, skip_special_tokens=True)
    assert "two frames from a 0:01:15" in prompt
    assert "Frame from 00:01:\nFrame from 01:01:" in prompt
