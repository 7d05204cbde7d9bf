"""What an operator sees of a few requests to real processes: metrics, logs and a trace."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from mmhandoff.client import Client
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.rig import Rig
from tests.support.services import free_address, scrape
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=4)
SECRET = "hunter2"
CALLER = """
import sys
from mmhandoff.client import Client
from mmhandoff.server.telemetry import exporting_spans
from opentelemetry import trace
from tests.support.synthetic import recipe, request

with exporting_spans("caller"), trace.get_tracer("app").start_as_current_span("app"):
    with Client(encoder=sys.argv[1], prefill=sys.argv[2], token=sys.argv[3]) as client:
        client.chat(request(recipe(256, steps=4)), request_id="traced-1").result()
"""


@pytest.fixture(scope="module")
def collector():
    """OTLP in both of its protocols."""
    spans = []

    def keep(export):
        for each in export.resource_spans:
            names = {pair.key: pair.value.string_value for pair in each.resource.attributes}
            for scope in each.scope_spans:
                spans.extend((names["service.name"], span) for span in scope.spans)
        return otlp.ExportTraceServiceResponse()

    class Http(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            keep(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    by_grpc = grpc.server(ThreadPoolExecutor(1))
    servicer = SimpleNamespace(Export=lambda export, _: keep(export))
    otlp_grpc.add_TraceServiceServicer_to_server(servicer, by_grpc)
    port = by_grpc.add_insecure_port("127.0.0.1:0")
    by_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Http) as by_http:
        threading.Thread(target=by_http.serve_forever, daemon=True).start()
        endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT"
        yield SimpleNamespace(
            spans=spans,
            http={endpoint: f"http://127.0.0.1:{by_http.server_port}"},
            grpc={endpoint: f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
        )
        by_http.shutdown()
    by_grpc.stop(None)


@pytest.fixture(scope="module")
def seen(tmp_path_factory, collector):
    rig = Rig(tmp_path_factory.mktemp("telemetry"))
    (tokens := rig.folder / "tokens").write_text(token := f"token-{SECRET}")
    pages = free_address(), free_address()

    def start(kind, page, otel):
        flags = "--log-format=json", f"--token-file={tokens}", f"--metrics-listen={page}"
        return rig.process(kind, *flags, log=log, **otel)

    with (
        (rig.folder / "log").open("a") as log,
        start("encoder", pages[0], collector.http) as encoder,
        start("prefill", pages[1], collector.grpc) as prefill,
    ):
        addresses = {"encoder": encoder.address, "prefill": prefill.address}
        command = [sys.executable, "-c", CALLER, *addresses.values(), token]
        subprocess.run(command, env=encoder.environment, check=True)
        with Client(**addresses, token=token) as client:
            client.chat(request(VIDEO)).result()
            handoff = client.encode(request(recipe(8), SECRET, cache_salt=SECRET)).handoff
            with refused("model.mismatch", SECRET):
                client.generate(edit(handoff, "model.family", SECRET)).result()
            with refused("internal.failure", SECRET):  # the back end's own words quote the media
                client.encode(request(recipe(8, wait_for=SECRET * 99)), request_id="failed-1")
        with Client(**addresses, token=f"wrong-{SECRET}") as client, refused("auth.token"):
            client.encoder_info()
        metrics = [scrape(page) for page in pages]
    text = (rig.folder / "log").read_text()
    return SimpleNamespace(metrics=metrics, text=text, lease=handoff.leases[0].id)


def test_metrics_count_what_happened(seen):
    encoder, prefill = ({name[10:]: value for name, value in m.items()} for m in seen.metrics)
    assert (encoder["items_total:hit"], encoder["items_total:miss"]) == (1, 3)
    assert (encoder["held_bytes"], encoder["leases"]) == (8 * 1024 + 64, 1)
    assert encoder["cached_bytes"] == (1 << 20) + 64
    assert encoder["refusals_total:auth.token"] == encoder["calls_total:INTERNAL:Encode"] == 1
    assert encoder["stage_seconds_count:tower"] == 2
    assert encoder["stage_seconds_count:process"] == encoder["calls_total:OK:Encode"] == 3
    assert prefill["refusals_total:model.mismatch"] == 1
    assert prefill["stage_seconds_count:fetch"] == prefill["calls_total:OK:Generate"] == 2
    assert (prefill["tokens_total:prompt"], prefill["tokens_total:completion"]) == (2 * 1026, 16)
    for each in (encoder, prefill):
        assert each["row_bytes_total:shared_memory"] == 2 << 20
        assert each["queue_depth:requests"] == each["queue_depth:memory"] == 0


def test_every_log_line_is_json_and_a_request_has_one_id_in_both_services(seen):
    lines = [json.loads(line) for line in seen.text.splitlines()]
    ids = {
        message: [line["request_id"] for line in lines if line["message"] == message]
        for message in ("Encode", "Generate")
    }
    assert ids["Encode"][0] == "traced-1"
    assert ids["Encode"][:2] == ids["Generate"][:2]
    assert len(set(ids["Encode"])) == 4
    [failure] = [line for line in lines if line["level"] == "error"]
    assert failure["request_id"] == "failed-1"
    assert "synthetic.py" in failure["stack"]


def test_neither_logs_nor_spans_hold_a_prompt_media_or_a_secret(seen, collector):
    assert any(span.status.message == "model.mismatch" for _, span in collector.spans)
    for text in (seen.text, str(collector.spans), str(seen.metrics)):
        assert SECRET not in text
        assert seen.lease not in text


def test_one_trace_spans_the_caller_the_encoder_and_prefill(seen, collector):
    [root] = [span for _, span in collector.spans if span.name == "app"]
    spans = {s.span_id: (who, s) for who, s in collector.spans if s.trace_id == root.trace_id}

    def path(who, span):
        own = f"{who.removeprefix('mmhandoff-')}:{span.name.rpartition('/')[2]}"
        return f"{path(*spans[span.parent_span_id])} {own}" if span.parent_span_id else own

    paths = {
        path(*each).removeprefix("caller:app caller:mmhandoff.chat ") for each in spans.values()
    }
    assert paths >= {
        "encoder:Encode encoder:process",
        "encoder:Encode encoder:tower",
        "prefill:Generate encoder:Fetch",
        "prefill:Generate prefill:prefill prefill:fetch",
        "prefill:Generate prefill:decode",
        "encoder:Release",
    }
    logged = [json.loads(line) for line in seen.text.splitlines() if "traced-1" in line]
    assert {line["trace_id"] for line in logged} == {root.trace_id.hex()}
