"""Every type that is served, at a chunk size that cuts every run."""

import asyncio

import pytest

from mmhandoff.adapters.sglang.target import PROVEN
from tests.sglang.engines import started
from tests.support.chats import ask, image, turn
from tests.support.oracle import differences


@pytest.mark.parametrize("family", [name for name in PROVEN if name != "qwen3_vl"])
async def test_mixed_and_pruned_prompts_match_transformers(tiny, files, family):
    model, later = tiny(family), files.mixed()
    later["messages"] += [turn("assistant", "A cat"), turn("user", image(files.picture(2)))]
    requests = [ask("What is"), files.mixed(), files.mixed(video_pruning_rate=0.5)]
    async with started(model, "--chunk-tokens=5") as pair:
        answers = await asyncio.gather(*(pair.client.chat(each).result() for each in requests))
        answers.append(await pair.client.chat(later).result())
    for request, answer in zip([*requests, later], answers, strict=True):
        assert differences(answer, model.oracle.answer(request)) == []
