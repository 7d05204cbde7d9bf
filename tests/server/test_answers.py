"""What the prefill service offers, refuses and adds, around an engine written for release 0.1.0."""

import asyncio
import json
import subprocess
import sys
from contextlib import aclosing

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core import OverloadedError, UnavailableError, features
from mmhandoff.v1 import prefill_pb2
from tests.support import services
from tests.support.refusals import refused
from tests.support.synthetic import NUM_TOKENS, recipe, request

CLIP = recipe(40, steps=2)


class Watched:
    """Records the rig's generations. `hook(seed, number)` is awaited before each step."""

    def __init__(self, rig, hook=None):
        self.asked, self.running, self.events = [], 0, []
        self._generate, self._hook, rig.engine.generate = rig.engine.generate, hook, self.generate

    async def generate(self, checked, rows, sampling):
        self.asked.append(sampling)
        self.events.append(f"began {sampling.seed}")
        self.running += 1
        try:
            async with aclosing(self._generate(checked, rows, sampling)) as steps:
                for number in range(sampling.max_tokens):
                    if self._hook:
                        await self._hook(sampling.seed, number)
                    step = await anext(steps)
                    self.events.append(f"step {sampling.seed}")
                    yield step
        finally:
            self.running -= 1


async def test_only_what_the_engine_declares_is_offered_beside_the_services_own(rig):
    for declared in (None, ["min_p"]):
        if declared:
            rig.engine.sampling_features = declared
        async with rig.here() as client:
            offered = set((await client.prefill_info()).info.features)
            offered &= {*features.OF_ENGINES, *features.OF_PREFILL}
            assert offered == {"n", "skip_special_tokens", *(declared or ())}
            with refused("version.feature_unsupported", "'ignore_eos'"):
                await client.chat(request(CLIP, ignore_eos=True)).result()


@pytest.mark.parametrize("fields", [{"logit_bias": {"256": 1}}, {"stop_token_ids": [3, 256]}])
async def test_a_token_outside_the_vocabulary_never_reaches_the_engine(rig, fields):
    rig.engine.sampling_features, engine = features.OF_ENGINES, Watched(rig)
    async with rig.here() as client:
        with refused("sampling.invalid", *fields, "256"):
            await client.chat(request(CLIP, **fields)).result()
    assert not engine.asked


async def test_the_context_ends_an_answer_even_before_min_tokens(rig):
    rig.engine.sampling_features, rig.engine.context_tokens = ["min_tokens"], 82 + 3
    async with rig.here() as client:
        answer = await client.chat(request(CLIP, min_tokens=NUM_TOKENS)).result()
    assert (len(answer.token_ids), answer.finish_reason) == (3, "length")


@pytest.mark.parametrize("transport", ["shared_memory", "grpc"])
async def test_each_of_n_answers_gets_every_row_and_the_prompt_is_counted_once(rig, transport):
    engine, metrics = Watched(rig), services.free_address()
    # There is room to receive the rows only once at a time.
    settings = {"metrics_listen": metrics, "max_held_bytes": 100 << 10, "reserve_seconds": 0}
    async with rig.here(transport, prefill=settings) as client:
        stream = client.chat(request(CLIP, n=3, seed=2**63 - 2))
        order = [delta.index async for delta in stream]
        answer = await stream.result()
        counts = await asyncio.to_thread(services.scrape, metrics)
    assert [each.token_ids for each in answer.choices] == [rig.expected(CLIP)] * 3
    assert order != sorted(order)
    seeds = [2**63 - 2, 2**63 - 1, -(2**63)]
    assert [(each.n, each.seed) for each in engine.asked] == [(1, seed) for seed in seeds]
    assert counts["mmhandoff_tokens_total:prompt"] == answer.usage.prompt_tokens
    assert counts["mmhandoff_tokens_total:completion"] == 3 * NUM_TOKENS


async def test_the_first_answer_begins_alone_and_nothing_is_sent_until_all_have_begun(rig):
    async def hold_the_last(seed, _):
        if seed == 2:
            await gate.wait()

    gate, engine, rig.engine.prefix_reuse = asyncio.Event(), Watched(rig, hold_the_last), True
    async with rig.here() as client:
        stream = client.chat(request(CLIP, n=3, seed=0))
        first = asyncio.ensure_future(anext(stream))
        await services.eventually(lambda: {"step 1", "began 2"} <= set(engine.events))
        await client.prefill_info()  # a message that had been sent would have come by now
        assert engine.events[:2] == ["began 0", "step 0"]
        assert sorted(engine.events[2:]) == ["began 1", "began 2", "step 1"]  # side by side
        assert not first.done()
        gate.set()
        assert (await stream.result()).choices[2].token_ids == rig.expected(CLIP)


@pytest.mark.parametrize("at", [0, 3], ids=["prefill", "decode"])
@pytest.mark.parametrize("cause", ["failure", "cancel"])
async def test_n_answers_take_n_places_and_end_together(rig, cause, at):
    async def hold(seed, number):
        if (seed, number) == (1, at):
            reached.set()
            await gate.wait()
            raise UnavailableError("engine.request_failed", "as the test asked")

    reached, gate, metrics = asyncio.Event(), asyncio.Event(), services.free_address()
    engine, rig.engine.prefix_reuse = Watched(rig, hold), True
    settings = {"max_requests": 4, "metrics_listen": metrics}
    async with rig.here("grpc", prefill=settings) as client:
        stream = client.chat(request(CLIP, n=3, seed=0, max_tokens=10**5))
        result = asyncio.ensure_future(stream.result())
        await reached.wait()
        with refused("overload.requests", "n is 2", kind=OverloadedError):
            await client.chat(request(CLIP, n=2)).result()
        with refused("sampling.invalid", "n is 5", "max_requests"):
            await client.chat(request(CLIP, n=5)).result()
        await rig.answers(client, CLIP)

        if cause == "failure":
            gate.set()
        else:
            await stream.cancel()
        with refused("engine.request_failed" if cause == "failure" else "rpc.cancelled"):
            await result
        for name in ("queue_depth:requests", "held_bytes"):
            await services.until_metric(metrics, name, lambda value: value == 0)
        assert engine.running == 0
        await services.until_nothing_is_held(client)


@pytest.mark.parametrize(
    ("stated", "wanted"),
    [
        (None, {}),
        ([], {}),
        ({"do_sample": True, "eos_token_id": 3, "top_k": None}, {}),
        ({"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.1},) * 2,
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"repetition_penalty": 1.05, "top_k": 1}, {"top_k": 1}),
        ({"temperature": "hot", "top_p": 0, "top_k": -1, "min_p": 0.5}, {"min_p": 0.5}),
    ],
)
async def test_info_gives_the_checkpoints_sampling_as_far_as_it_can_be_used(rig, stated, wanted):
    rig.engine.sampling_features = ["min_p"]
    if stated is not None:
        (rig.folder / "generation_config.json").write_text(json.dumps(stated))
    async with rig.here(prefill={"model": str(rig.folder)}) as client:
        info = await client.prefill_info()
    assert info.checkpoint_sampling == prefill_pb2.Sampling(**wanted)


async def test_the_command_reads_its_checkpoint(qwen_services):
    async with AsyncClient(**qwen_services) as client:
        assert "parse_response" in (await client.prefill_info()).info.features


def test_a_model_that_is_not_transformers_own_does_not_import_it(rig):
    code = f"""
import pathlib, sys
from mmhandoff.server.prefill import service
assert service.response_format(pathlib.Path({str(rig.folder)!r}), None) is None
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
