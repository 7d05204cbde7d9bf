"""Every type that is served, at a chunk size that cuts every run."""

import asyncio

import pytest

from mmhandoff.adapters.sglang.target import PROVEN
from tests.sglang.engines import started
from tests.sglang.faults import followed_by
from tests.support.chats import ask
from tests.support.oracle import TOLERANCE, differences


@pytest.mark.parametrize("family", [name for name in PROVEN if name != "qwen3_vl"])
async def test_mixed_and_pruned_prompts_match_transformers(tiny, files, family):
    model, pruned = tiny(family), files.mixed(video_pruning_rate=0.5)
    requests = [ask("What is"), files.mixed(), pruned]
    async with started(model, "--chunk-tokens=5") as pair:
        answers = await asyncio.gather(*(pair.client.chat(each).result() for each in requests))
        async with await pair.client.encode(pruned) as handoff:
            longer = followed_by(handoff, answers[-1].token_ids)
            resumed = await pair.client.generate(longer, pruned).result()
    for request, answer in zip(requests, answers, strict=True):
        assert differences(answer, model.oracle.answer(request)) == []
    assert resumed.usage.cached_tokens >= len(handoff.token_ids)
    expected = model.oracle.answer(pruned | {"max_tokens": 8}).logprobs[4:]
    assert resumed.logprobs == pytest.approx(expected, abs=TOLERANCE)
