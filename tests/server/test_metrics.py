"""The latency histograms, the tower's metrics, and the table of them all."""

import asyncio
import re
import time
from importlib.metadata import version

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mmhandoff.server.gateway.service import serve
from mmhandoff.server.gateway.settings import GatewaySettings
from tests.support import pieces, synthetic
from tests.support.refusals import refused
from tests.support.rig import Rig
from tests.support.services import ROOT, eventually, free_address, get, metric, until_metric
from tests.support.synthetic import NUM_TOKENS, recipe, request

BUSY = "tower_busy_seconds_total"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, 64, encoder=pieces.Encoder)


@pytest.fixture
async def families(rig):
    """By role, of services that have had no call."""
    pages = {"encoder": free_address(), "prefill": free_address()}
    prefill, front = {"metrics_listen": pages["prefill"]}, GatewaySettings(listen="127.0.0.1:0")
    async with (
        rig.here(metrics_listen=pages["encoder"], prefill=prefill, device="cpu") as client,
        serve(front, client.addresses) as pages["serve"],
    ):
        texts = {role: await asyncio.to_thread(get, pages[role], "/metrics") for role in pages}
    return {role: list(text_string_to_metric_families(texts[role][1])) for role in texts}


async def test_the_manual_lists_each_metric_with_its_type_and_its_services(families):
    real = {}
    for role, own in families.items():
        for family in own:
            if family.name.startswith("mmhandoff_") and not family.name.endswith("_created"):
                name = family.name.removeprefix("mmhandoff_")
                name += "_total" if family.type == "counter" else ""
                real.setdefault((name, family.type), set()).add(role[0].upper())
    section = (ROOT / "docs/monitoring.md").read_text().split("\n## Metrics\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \| ([EPS ]+) \|", section, re.M)
    assert {(name, kind): set(roles.split()) for name, kind, roles in rows} == real


async def test_each_service_says_what_it_runs(families, rig):
    found = {
        role: family.samples[0].labels
        for role, own in families.items()
        for family in own
        if family.name == "mmhandoff_build_info"
    }
    assert found["serve"] == {"role": "serve", "version": version("mmhandoff"), "model": ""}
    both = {"version": version("mmhandoff"), "engine": "transformers", "dtype": "bfloat16"}
    both["model"] = rig.encoder.model.name
    assert found["encoder"] == both | {"role": "encoder", "device": "cpu"}
    assert found["prefill"] == both | {"role": "prefill", "device": "auto"}


@pytest.mark.parametrize("kind", [pieces.Encoder, synthetic.Encoder])
async def test_the_tower_counts_as_busy_during_one_long_batch_and_not_after_it(tmp_path, kind):
    rig, page = Rig(tmp_path, 64, encoder=kind), free_address()
    gate = rig.encoder.gate(0, 0)
    async with rig.here(metrics_listen=page) as client:
        assert await metric(page, BUSY) == 0
        began = time.monotonic()
        call = asyncio.create_task(client.encode(request(recipe(8))))
        await until_metric(page, BUSY, bool)
        before = await metric(page, BUSY)
        await asyncio.sleep(0.1)
        during = await metric(page, BUSY)
        gate.set()
        await call
        after = await metric(page, BUSY)
        assert before + 0.099 <= during <= after <= time.monotonic() - began
        assert await metric(page, BUSY) == after


async def test_batch_sizes_are_those_that_the_tower_was_given(rig):
    page, gate = free_address(), rig.encoder.gate(0, 0)
    async with rig.here(metrics_listen=page) as client:
        await client.encode(request(recipe(1)), early=True)
        await eventually(lambda: rig.encoder.batches)
        call = asyncio.create_task(
            client.encode(request(*(recipe(1, seed=seed) for seed in range(1, 6))))
        )
        await eventually(lambda: len(rig.encoder.closed) == 6)
        gate.set()
        await call
        assert list(map(len, rig.encoder.batches)) == [1, 5]
        names = ("count", "sum", "bucket:4.0", "bucket:6.0")
        assert [await metric(page, f"tower_batch_size_{name}") for name in names] == [2, 6, 1, 2]


async def test_a_request_has_one_first_token_and_each_answer_its_own_gaps(rig):
    page, rig.engine.after_token = free_address(), lambda: asyncio.sleep(0.01)
    async with rig.here(prefill={"metrics_listen": page, "max_requests": 3}) as client:
        await client.chat(request(recipe(8), n=3)).result()
        with refused("sampling.invalid"):  # which is not admitted, and so is not timed
            await client.chat(request(recipe(8), n=4)).result()
        await until_metric(page, "calls_total:OK:Generate", bool)
        assert await metric(page, "time_to_first_token_seconds_count") == 1
        assert await metric(page, "request_seconds_count:Generate") == 1
        assert await metric(page, "inter_token_latency_seconds_count") == 3 * (NUM_TOKENS - 1)
        gaps = await metric(page, "inter_token_latency_seconds_sum")
        first = await metric(page, "time_to_first_token_seconds_sum")
        assert gaps >= 3 * (NUM_TOKENS - 1) * 0.009
        assert first + gaps / 3 <= await metric(page, "request_seconds_sum:Generate")
