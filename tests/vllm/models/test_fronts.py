"""Both commands that start vLLM, on families that hear or have runs that cannot be cut."""

import json
from types import SimpleNamespace

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.client import Client
from tests.models.test_parity import chat, items
from tests.support import services
from tests.support.oracle import differences
from tests.vllm import served
from tests.vllm.bench import BOTH_WAYS
from tests.vllm.environment import SMALL


async def test_vllm_serve_takes_images_video_and_audio(models, files, tmp_path):
    requests = [chat(*items(files, modality)) for modality in FAMILIES["gemma4"].modalities]
    model = models.open(tmp_path, "gemma4", requests)
    command = [services.MMHANDOFF, "vllm", "serve", model.folder, "--encoder", model.address]
    config = BOTH_WAYS | {"max_model_len": 2048}
    async with served.server(command, tmp_path, model.folder, config) as front:
        for request, expected in zip(requests, model.answers, strict=True):
            oracle = SimpleNamespace(answer=lambda _, own=expected: own)
            for _ in range(2):  # the second has a prefix hit
                assert await front.differences(request, oracle) == []


def test_the_prefill_service_runs_a_model_that_only_hears(models, files, tmp_path):
    model = models.open(tmp_path, "qwen2_audio", [request := chat(*items(files, "audio"))])
    flags = ["--engine=vllm", "--engine-args", json.dumps(SMALL)]
    with (
        services.service("prefill", model.folder, *flags) as prefill,
        Client(encoder=model.address, prefill=prefill.address) as client,
    ):
        assert differences(client.chat(request).result(), model.answers[0]) == []
