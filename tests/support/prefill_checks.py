"""What the prefill service must do on every real engine."""

import asyncio
import json

import jsonschema
import numpy as np
import pytest

from tests.support.chats import ask, image, video
from tests.support.fronts import SCHEMA
from tests.support.oracle import differences


async def check_concurrent_requests(client, qwen, files):
    requests = [
        ask("What is", max_tokens=8),
        files.mixed(max_tokens=12),
        files.mixed(video_pruning_rate=0.5, max_tokens=12),
        ask(image(files.picture()), image(files.picture())),
        *(ask(video(files.clip(seed % 3)), "x" * seed, max_tokens=10) for seed in range(8)),
    ]
    answers = await asyncio.gather(*(client.chat(request).result() for request in requests))
    for request, answer in zip(requests, answers, strict=True):
        assert differences(answer, qwen.oracle.answer(request)) == []
    assert "logprobs" in differences(answers[1], qwen.oracle.answer(requests[2]))


def obeying(request, schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return request | {"response_format": form, "max_tokens": 200}


async def check_schema_is_obeyed(client, request):
    request = obeying(request, SCHEMA) | {"top_logprobs": 20}
    [answer] = (await client.chat(request).result()).choices
    assert answer.finish_reason == "stop"
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    # As the manual says, these log-probs are among the tokens that the schema allows.
    assert 0 < len(answer.top_logprobs[0]) < 20
    assert sum(np.exp(each.logprob) for each in answer.top_logprobs[0]) == pytest.approx(1)
