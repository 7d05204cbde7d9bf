"""Every shipped query, in a Prometheus that scrapes two encoders, prefill and `serve`."""

import base64
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from mmhandoff.client import Client
from tests.monitoring.prometheus import ALERTS, DASHBOARD, running, until
from tests.support import services
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.rig import Rig
from tests.support.synthetic import NUM_TOKENS, recipe, request

NUM_CHATS, BATCH_SECONDS, HANGS_AT = 24, 0.02, 5
TARGETS = {
    f"{panel['title']}: {target['legendFormat']}": (panel["fieldConfig"]["defaults"], target)
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
ALWAYS_ZERO = {"Cache hit rates: prefix cache"}  # which the synthetic engine lacks


def chat(front, *recipes):
    urls = (f"data:video/mp4;base64,{base64.b64encode(r['video']).decode()}" for r in recipes)
    parts = [{"type": "video_url", "video_url": {"url": url}} for url in urls]
    return front.chat.completions.create(model="m", temperature=0, **request(*parts))


def load(front):
    """Each file comes in three chats."""

    def one(number):
        seeds = range(number % 8 * 4, number % 8 * 4 + 4)
        chat(front, *(recipe(64, 2, seed, filler="." * 100_000) for seed in seeds))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(one, range(NUM_CHATS)))


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("live"), 64)
    pages = [services.free_address() for _ in range(3)]
    tower = f'--engine-args={{"per_call": {BATCH_SECONDS}, "hangs_at": {HANGS_AT}}}'
    own = "--engine=pieces", tower, "--lease-seconds=3600"
    with ExitStack() as stack:
        start = stack.enter_context
        encoders = [
            start(rig.process("encoder", *own, f"--metrics-listen={page}")) for page in pages[:2]
        ]
        stack.callback(encoders[0].process.kill)  # its tower never returns
        prefill = start(rig.process("prefill", f"--metrics-listen={pages[2]}", "--max-requests=8"))
        flags = [f"--encoder={each.address}" for each in encoders]
        flags += [f"--prefill={prefill.address}", "--listen=127.0.0.1:0", "--model-name=m"]
        serve = start(services.Process([services.MMHANDOFF, "serve", *flags, "--drain-seconds=0"]))
        targets = {"encoder": pages[:2], "prefill": pages[2:], "serve": [serve.address]}
        prometheus = start(running(rig.folder, targets))
        front = start(openai.OpenAI(base_url=f"http://{serve.address}/v1", api_key="k"))
        client = start(Client(encoder=encoders[0].address, prefill=prefill.address))

        prometheus.scraped_again()
        # A series whose labels are not known beforehand has a rate only from its second count.
        for work in (lambda: chat(front, recipe(64)), lambda: load(front)):
            with pytest.raises(openai.NotFoundError):
                front.models.retrieve("another")
            work()
            prometheus.scraped_again()
        handoff = client.encode(request(recipe(8))).handoff
        # This one stays in the tower, so that the gauges have something to show.
        stuck = client.encode(request(recipe(256, HANGS_AT + 1)), early=True).handoff
        at = prometheus.scraped_again()
        yield SimpleNamespace(
            prometheus=prometheus,
            at=at,
            client=client,
            handoff=handoff,
            stuck=stuck,
            stuck_page=pages[0],
            idle_encoder=encoders[1],
        )


def values(live, name):
    """Grafana leaves a gap for NaN, which is a ratio of no events."""
    found = live.prometheus.query(TARGETS[name][1]["expr"], live.at)
    return [(labels, value) for labels, value in found if not math.isnan(value)]


@pytest.mark.parametrize("name", TARGETS)
def test_each_query_of_the_dashboard_gives_values_that_fit_its_unit(live, name):
    field, target = TARGETS[name]
    assert live.prometheus.unknown_names(target["expr"], target["legendFormat"], live.at) == []
    found = values(live, name)
    most = {"percentunit": 1, "s": 60, "bytes": 4 << 30}.get(field["unit"], 1e8)
    assert found
    assert all(0 <= value <= most for _, value in found)
    assert any(value for _, value in found) == (name not in ALWAYS_ZERO)
    named = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
    assert set(named) <= {label for labels, _ in found for label in labels}
    assert len({tuple(map(labels.get, named)) for labels, _ in found}) == len(found)


def test_the_dashboard_tells_the_services_apart(live):
    for panel in ("Time to first token", "Time between tokens"):
        roles = [labels["role"] for labels, _ in values(live, f"{panel}: {{{{role}}}} p95")]
        assert sorted(roles) == ["prefill", "serve"]
    [processes] = [name for name in TARGETS if name.startswith("Processes")]
    counts = {labels["role"]: count for labels, count in values(live, processes)}
    assert counts == {"encoder": 2, "prefill": 1, "serve": 1}


def test_prometheus_has_counted_the_load(live):
    def totals(name):
        return [value for _, value in live.prometheus.query(f"mmhandoff_{name}", live.at)]

    chats = NUM_CHATS + 1
    assert totals("time_to_first_token_seconds_count") == [chats] * 2
    assert totals("inter_token_latency_seconds_count") == [chats * (NUM_TOKENS - 1)] * 2
    assert totals('request_seconds_count{method=~"chat|Generate"}') == [chats] * 2
    batches, busy = totals("tower_batch_size_count"), totals("tower_busy_seconds_total")
    assert sum(busy) >= (sum(batches) - 1) * BATCH_SECONDS


def test_the_dashboards_job_variable_finds_every_job(live):
    [variable] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "job"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    jobs = live.prometheus.api(f"label/{label}/values", **{"match[]": metric})
    assert jobs == ["mmhandoff-encoder", "mmhandoff-prefill", "mmhandoff-serve"]


@pytest.mark.parametrize("name", ALERTS)
def test_each_alert_reads_series_that_exist_before_anything_has_gone_wrong(live, name):
    expression, summary = ALERTS[name]["expr"], ALERTS[name]["annotations"]["summary"]
    assert live.prometheus.unknown_names(expression, summary, live.at) == []
    assert live.prometheus.query(expression, live.at) == []
    any_value = re.sub(r"(>|==) [\d.]+", ">= 0", expression)
    assert live.prometheus.query(any_value, live.at)


def test_prometheus_has_loaded_and_evaluated_every_rule(live):
    [group] = live.prometheus.api("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(ALERTS, "ok")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("mmhandoff_calls_total", "mmhandoff_call_total"),
        (" code", " status"),
        ("DATA_LOSS", "DATALOSS"),
        ("job", "jbo"),
    ],
)
def test_a_misspelt_metric_label_or_value_is_caught(live, right, wrong):
    planted = ALERTS["MmhandoffRequestsFailing"]["expr"].replace(right, wrong, 1)
    assert live.prometheus.unknown_names(planted, "", live.at) == [wrong.strip()]


# These harm the services. The tests above read only what was so at `live.at`.


def test_a_tower_that_hangs_reads_as_fully_busy_and_as_stuck(live):
    """Over a shorter window than the rule's own."""
    stuck = ALERTS["MmhandoffTowerStuck"]["expr"].replace("[5m]", "[4s]")
    until(lambda: live.prometheus.query(stuck))
    busy = TARGETS["Tower utilisation: {{instance}}"][1]["expr"].replace("$__rate_interval", "4s")

    def is_only_it_busy():
        found = {labels["instance"]: value for labels, value in live.prometheus.query(busy)}
        return found.pop(live.stuck_page, 0) > 0.9 and list(found.values()) == [0]

    until(is_only_it_busy)


def test_real_faults_raise_their_alerts(live):
    """An alert is pending first, and test_alerts.py covers the wait until it fires."""
    client = live.client
    with refused("model.mismatch"):
        client.generate(edit(live.handoff, "model.family", "another")).result()
    for _ in range(5):
        with refused("internal.failure"):
            client.encode(request({"type": "video", "video": b"no recipe"}))
    with ThreadPoolExecutor(1) as caller, client.generate(live.stuck, request(n=8)) as full:
        caller.submit(full.result)
        until(lambda: live.prometheus.query('mmhandoff_queue_depth{queue="requests"} == 8'))
        for _ in range(5):
            with refused("overload.requests"):
                client.generate(live.handoff).result()
    live.idle_encoder.process.terminate()
    names = ("ModelMismatch", "RequestsFailing", "Overloaded", "Down")
    until(lambda: live.prometheus.raised() == {f"Mmhandoff{name}" for name in names})
