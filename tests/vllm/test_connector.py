"""A fetch that fails in the worker fails its own request, and nothing else."""

import signal
import socket

import pytest
from vllm.distributed.ec_transfer import get_ec_transfer

from mmhandoff.adapters.vllm.architectures import rotary_table_size
from mmhandoff.client import Client
from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.layouts import edit
from tests.support.services import eventually
from tests.vllm.bench import Bench, Run


@pytest.fixture(scope="module")
def doomed(qwen):
    """A client of a second encoder."""
    with (
        services.encoder_from_main(qwen.folder) as process,
        Client(encoder=process.address) as client,
    ):
        client.process, client.address = process.process, process.address
        yield client


@pytest.fixture(scope="module")
def bench(qwen, doomed):
    with Bench(qwen, intake={"allow_encoder": [qwen.encoder.address, doomed.address]}) as running:
        yield running


@pytest.fixture
def good(qwen, files):
    request = ask(video(files.clip()), "them" * 30, max_tokens=6)
    with qwen.client.encode(request) as handoff:
        yield handoff, qwen.oracle.answer(request)


def failure_beside(bench, good, bad):
    """The rule under which `bad` fails, while a good request is answered beside it."""
    handoff, expected = good
    rendered = bench.render(bad)
    failing, other = bench.add(rendered), bench.add(bench.render(handoff, 6))
    outputs = bench.finish()
    (failed,) = outputs[failing].outputs
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    assert Run(output=outputs[other]).logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    ticket = rendered[1].extra_args["ec_transfer_params"]["mmhandoff"]["ticket"]
    ((_, rule, *_),) = bench.engine.collective_rpc("mmhandoff_failure", args=(ticket,))
    return rule


def test_a_lost_lease_is_refused_even_if_its_rows_are_cached(bench, qwen, files, good):
    with qwen.client.encode(ask(image(files.picture(5, 256, 256)))) as released:
        bench.run(bench.render(released))
    assert failure_beside(bench, good, released) == "lease.not_found"


def test_a_borrowed_content_key_neither_reads_nor_fills_a_cache(bench, qwen, files, good):
    first, other = (ask(image(files.picture(seed, 256, 256))) for seed in (6, 7))
    with qwen.client.encode(first) as theirs, qwen.client.encode(other) as ours:
        forged = edit(ours, "items.0.content_key", theirs.items[0].content_key)
        assert failure_beside(bench, good, forged) == "lease.content_mismatch"
        assert bench.run(bench.render(theirs)).differences(qwen.oracle.answer(first)) == []
        assert failure_beside(bench, good, forged) == "lease.content_mismatch"


def test_the_allow_list_holds_in_the_worker(bench, good):
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        address = f"127.0.0.1:{unlisted.getsockname()[1]}"
        elsewhere = edit(good[0], "items.0.rows.source.address", address)
        assert failure_beside(bench, good, elsewhere) == "lease.encoder_not_allowed"


async def test_an_aborted_request_gives_up_its_rows(bench, good):
    name = bench.add(bench.render(good[0]))
    bench.compute(8)
    assert bench.held_bytes > 0
    bench.engine.abort_request([name])
    await eventually(lambda: bench.held_bytes == 0)


def test_a_frozen_encoder_holds_up_nobody_and_its_death_fails_one_request(
    bench, doomed, files, good
):
    handoff = doomed.encode(ask(image(files.picture(8)))).__enter__()
    doomed.process.send_signal(signal.SIGSTOP)
    waiting, other = bench.add(bench.render(handoff)), bench.add(bench.render(good[0], 1))
    outputs = {}
    while other not in outputs:
        outputs |= {output.request_id: output for output in bench.compute()}
    doomed.process.kill()
    outputs |= bench.finish()
    assert outputs[other].outputs[0].token_ids[0] == good[1].token_ids[0]
    assert outputs[waiting].outputs[0].finish_reason == "error"
    assert failure_beside(bench, good, handoff) == "fetch.encoder_lost"


def test_a_worker_waits_for_a_fetch_only_in_a_step_with_nothing_to_run(bench, good, monkeypatch):
    bench.forget()
    waits = []
    monkeypatch.setattr(get_ec_transfer()._fetcher, "wait_for_news", waits.append)
    bench.add(bench.render(good[0], 6))
    bench.compute(8)
    assert waits
    waits.clear()
    bench.add(bench.render(good[0]))
    for _ in range(4):
        bench.compute(8)
    assert waits == []
    bench.finish()


def test_the_bound_on_positions_is_the_size_of_vllms_rotary_table(bench, qwen):
    def table_size(model):
        return len(model.get_language_model().model.layers[0].self_attn.rotary_emb.cos_sin_cache)

    assert bench.engine.apply_model(table_size) == [
        rotary_table_size(str(qwen.folder), qwen.family)
    ]
