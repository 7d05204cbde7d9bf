"""Both halves on the device, against transformers in one process."""

import asyncio
import threading
from dataclasses import replace

import pytest
import torch

from mmhandoff.diagnostics.parity import TOLERANCES
from tests.gpu.batching import rows_of
from tests.support.chats import ask, image, video
from tests.support.oracle import Oracle, differences
from tests.support.services import eventually, here

TOLERANCE = TOLERANCES["bfloat16"]
# Of an image's largest value. A batch changes the order of sums.
BATCH_SHARES = {"float32": 1e-4, "bfloat16": 2**-4}


@pytest.mark.parametrize("rate", [0, 0.5])
async def test_float32_parity_in_chunks_and_after_a_hit(qwen, files, device, rate, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the patch convolution
    settings, request = {"device": device, "dtype": "float32"}, files.mixed(video_pruning_rate=rate)
    engine = qwen.new_engine(**settings, chunk_tokens=16, prefix_cache_bytes=40 * 1280)
    async with here(qwen.new_encoder(**settings), engine) as client:
        answers = [await client.chat(request).result() for _ in range(2)]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 40]
    assert [differences(answer, qwen.oracle.answer(request)) for answer in answers] == [[], []]


@torch.inference_mode()
def logprobs_along(oracle, request, token_ids):
    """Every log-prob at each step of that answer. Rounding may break a tie the other way."""
    inputs = oracle.inputs(request).to(oracle.model.device)
    prompt, oracle.model.base_model.rope_deltas = inputs["input_ids"][0].tolist(), None
    output = oracle.model.generate(
        **inputs,
        max_new_tokens=len(token_ids),
        prefix_allowed_tokens_fn=lambda _, ids: [token_ids[len(ids) - len(prompt)]],
        return_dict_in_generate=True,
        output_logits=True,
    )
    return prompt, torch.cat(output.logits).float().log_softmax(-1).cpu()


# With deepstack levels, with one level, and prepared whole.
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "llava"])
async def test_bfloat16_parity(tiny, files, device, family, record_property):
    model, settings = tiny(family), {"device": device, "dtype": "bfloat16"}
    clip = [] if family == "llava" else [video(files.clip())]
    request, other = (
        ask("Compare:", *clip, image(files.picture(seed, 192, 96)), "them") for seed in (0, 7)
    )
    halves = model.new_encoder(**settings), model.new_engine(**settings, chunk_tokens=16)
    async with here(*halves) as client:
        answer = await client.chat(request | {"logprobs": True, "top_logprobs": 20}).result()
    (oracle := Oracle(model.folder, torch.bfloat16)).model.to(device)

    def furthest(body):
        prompt, expected = logprobs_along(oracle, body, answer.token_ids)
        assert list(answer.handoff.token_ids) == prompt
        steps = zip(answer.choices[0].top_logprobs, expected, strict=True)
        return max(
            abs(each.logprob - wanted[each.token_id]) for top, wanted in steps for each in top
        )

    assert answer.handoff.items[0].rows.dtype == "bfloat16"
    gap, control = float(furthest(request)), float(furthest(other))
    record_property("note", f"log-probs within {gap:.3f}; {control:.1f} for another image")
    assert gap <= TOLERANCE < control


@pytest.mark.parametrize("dtype", BATCH_SHARES)
async def test_a_batch_gives_each_image_its_own_rows(qwen, files, device, dtype):
    backend, go_on, sizes = qwen.new_encoder(device=device, dtype=dtype), threading.Event(), []
    requests = [ask(image(files.picture(n, 96 + 32 * (n % 2), 64))) for n in range(12)]

    def run_tower(pieces, into, run=backend.run_tower):
        sizes.append(len(pieces))
        assert go_on.wait(60)
        return run(pieces, into)

    def plan(*given, plan=backend.plan):
        made = yield from plan(*given)

        def pieces():
            yield from made.pieces
            queued.append(made)

        return replace(made, pieces=pieces())

    backend.run_tower, backend.plan, queued = run_tower, plan, []
    async with here(backend) as client:
        batched = asyncio.gather(*(rows_of(client, each) for each in requests))
        await eventually(lambda: len(queued) == len(requests))
        go_on.set()
        batched, largest = await batched, max(sizes)
        alone = [await rows_of(client, each | {"cache_salt": "alone"}) for each in requests]
    assert largest >= len(requests) // 2
    assert sizes[-len(requests) :] == [1] * len(requests)
    for found, wanted, other in zip(batched, alone, alone[2:] + alone[:2], strict=True):
        allowed = BATCH_SHARES[dtype] * abs(wanted).max()
        assert abs(found - wanted).max() <= allowed < abs(found - other).max()
