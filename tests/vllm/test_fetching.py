"""A worker fetches only the rows that it lacks, and a request runs as far as they have come."""

import gc
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType

import pytest
from vllm.distributed.ec_transfer import get_ec_transfer

from mmhandoff.adapters.vllm import render
from mmhandoff.adapters.vllm.fetcher import Fetcher
from mmhandoff.client import Client
from tests.support.chats import ask, image, turn, video
from tests.support.layouts import edit
from tests.support.oracle import TOLERANCE
from tests.support.refusals import refused
from tests.support.relay import relay
from tests.support.services import eventually
from tests.vllm.bench import Bench, Run, greedy
from tests.vllm.gated import GatedEncoder, long_video

HELD_ROWS = 1400  # of 1 KiB each: room for one long video
TRANSPORTS = pytest.mark.parametrize("transport", ["shared_memory", "bulk_socket", "grpc"])


@pytest.fixture(scope="module")
def encoder(qwen, tmp_path_factory):
    with GatedEncoder(qwen.folder, tmp_path_factory.mktemp("gated")) as running:
        yield running


@pytest.fixture(scope="module")
def client(encoder):
    with Client(encoder=encoder.address) as opened:
        yield opened


@pytest.fixture(scope="module")
def bench(qwen):
    with Bench(qwen, intake={"max_held_bytes": HELD_ROWS << 10, "reserve_seconds": 0}) as running:
        running.start_early(True)
        yield running


@pytest.fixture(autouse=True)
async def nothing_is_left_held(bench, encoder):
    yield
    bench.engine.abort_request(list(bench.engine.output_processor.external_req_ids))
    bench.forget()
    assert get_ec_transfer()._fetcher._intake.buffers.used_bytes == 0
    await encoder.until_idle()


@pytest.fixture
def use(monkeypatch):
    def use(transport):
        fetcher = get_ec_transfer()._fetcher
        only = [each for each in fetcher._intake.receivers if each.name == transport]
        monkeypatch.setattr(fetcher, "_intake", replace(fetcher._intake, receivers=only))

    return use


class Asked:
    """A request that is in the engine."""

    def __init__(self, bench, handoff, max_tokens=4):
        self._bench, rendered = bench, bench.render(handoff, max_tokens)
        self._ticket = rendered[1].extra_args["ec_transfer_params"]["mmhandoff"]["ticket"]
        self.name = bench.add(rendered)
        self.request = list(bench.scheduler.requests.values())[-1]

    @property
    def rows_fetched(self):
        return self._ask("mmhandoff_cost")["bytes"] / 1024

    @property
    def failure(self):
        return self._ask("mmhandoff_failure")[1]

    async def computes(self, num_tokens):
        """And no more, though the engine goes on stepping."""

        def has_reached():
            assert self._bench.engine.step() == []
            return self.request.num_computed_tokens >= num_tokens

        await eventually(has_reached)
        assert all(has_reached() for _ in range(5))
        assert self.request.num_computed_tokens == num_tokens

    def _ask(self, method):
        return self._bench.engine.collective_rpc(method, args=(self._ticket,))[0]


def is_right(output, expected):
    logprobs = pytest.approx(expected.logprobs, abs=TOLERANCE)
    return (
        output.outputs[0].token_ids == expected.token_ids and Run([], output).logprobs == logprobs
    )


def pads_of(handoff):
    runs = (run for item in handoff.items for run in item.runs)
    return [index for run in runs for index in range(run.offset, run.stop)]


def leave_only_kv(bench, handoff, hit):
    """vLLM's prefix cache has so many tokens, and nothing has any rows."""
    bench.start_early(False)
    name = bench.add(bench.render(handoff))
    bench.compute(hit + 1)
    bench.start_early(True)
    bench.engine.abort_request([name])
    bench.forget_rows()


@contextmanager
def half_encoded(client, encoder, num_rows, request):
    """An early handoff, and what lets the tower go past so many rows."""
    with ExitStack() as gate:
        gate.enter_context(encoder.stopping_after(num_rows))
        with client.encode(request, early=True) as handoff:
            yield handoff, gate.close


def num_holders():
    return sum(len(copy.holders) for copy in get_ec_transfer()._fetcher._copies._by_item.values())


@pytest.fixture(scope="module")
def short(qwen, files):
    request = ask(video(files.clip(3, 128, 128)), image(files.picture()), "them" * 40, max_tokens=8)
    request |= {"mm_processor_kwargs": {"fps": 4}}
    return request, qwen.oracle.answer(request)


@TRANSPORTS
def test_no_row_is_fetched_that_a_prefix_hit_covers(bench, client, short, use, transport):
    use(transport)
    request, expected = short
    with client.encode(request) as handoff:
        pads, hits = pads_of(handoff), range(32, len(expected.prompt) - 1, 32)
        assert any({hit - 1, hit} <= set(pads) for hit in hits)
        assert hits[-1] > pads[-1]
        for hit in hits:
            bench.forget()
            leave_only_kv(bench, handoff, hit)
            asked = Asked(bench, handoff, 8)
            output = bench.finish()[asked.name]
            assert (output.num_cached_tokens, is_right(output, expected)) == (hit, True)
            assert asked.rows_fetched == sum(pad >= hit for pad in pads)


@pytest.mark.parametrize("worker_has_rows", [True, False])
def test_a_later_turn_fetches_at_most_the_rows_after_the_last_whole_block(
    bench, client, qwen, files, worker_has_rows
):
    request = ask("Look at this clip:", video(files.clip(5, 256, 256)), max_tokens=1)
    with client.encode(request) as first:
        bench.run(bench.render(first, 1))
    if not worker_has_rows:
        bench.forget_rows()
    request["messages"] += [turn("assistant", "A clip."), turn("user", "Of what?")]
    with client.encode(request) as later:
        asked = Asked(bench, later, 1)
        assert is_right(bench.finish()[asked.name], qwen.oracle.answer(request))
    num_after = sum(pad >= len(first.token_ids) // 32 * 32 for pad in pads_of(first))
    assert 0 < num_after < 32
    assert asked.rows_fetched == (0 if worker_has_rows else num_after)


@TRANSPORTS
@pytest.mark.parametrize("hit", [64, 160])
def test_a_preempted_request_gets_the_rows_that_it_skipped_after_its_leases_have_ended(
    bench, client, encoder, short, use, transport, hit
):
    use(transport)
    request, expected = short
    with client.encode(request) as handoff:
        leave_only_kv(bench, handoff, hit)
        asked = Asked(bench, handoff, 8)
        while not asked.request.num_output_tokens:
            bench.compute()
    assert encoder.metric("leases") == 0
    assert asked.rows_fetched < len(pads_of(handoff))
    for _ in range(2):
        assert bench.engine.reset_prefix_cache(reset_running_requests=True)
        bench.engine.reset_encoder_cache()
        bench.compute()
    assert is_right(bench.finish()[asked.name], expected)
    assert (asked.request.num_preemptions, asked.rows_fetched) == (2, len(pads_of(handoff)))


def test_rows_that_one_request_skipped_are_fetched_for_another_that_needs_them(
    bench, client, qwen, short
):
    """Their item is in vLLM's encoder cache under one name, with a part of its rows."""
    request, expected = short
    moved = request | {"messages": [turn("user", "So", *request["messages"][0]["content"])]}
    with client.encode(request) as handoff, client.encode(moved) as other:
        leave_only_kv(bench, handoff, 64)
        first = Asked(bench, handoff, 8)
        bench.compute()
        second = Asked(bench, other, 8)
        outputs = bench.finish()
    assert is_right(outputs[first.name], expected)
    assert is_right(outputs[second.name], qwen.oracle.answer(moved))
    assert second.rows_fetched == sum(pad < 64 for pad in pads_of(handoff))


def test_an_item_that_comes_again_after_the_hit_is_fetched_whole_and_once(
    bench, client, qwen, files
):
    request = ask(*[image(files.picture(2, 256, 256))] * 2)
    with client.encode(request) as handoff:
        leave_only_kv(bench, handoff, 32)
        asked = Asked(bench, handoff)
        assert is_right(bench.finish()[asked.name], qwen.oracle.answer(request))
    assert asked.rows_fetched == 64


def test_inline_rows_may_lie_between_leased_ones(bench, client, qwen, files):
    request = files.mixed()
    with client.encode(request) as leased:
        inline = client.fetch(leased)
        mixed = edit(leased, "items.1", inline.items[1])
        asked = Asked(bench, mixed)
        assert is_right(bench.finish()[asked.name], qwen.oracle.answer(request))
    assert asked.rows_fetched == len(pads_of(leased)) - leased.items[1].num_pads
    assert bench.run(bench.render(inline)).differences(qwen.oracle.answer(request)) == []


async def test_prefill_starts_on_the_first_item_while_the_next_is_not_encoded(
    bench, client, encoder, qwen, files
):
    request = ask(image(files.picture(20, 128, 128)), "and", image(files.picture(21)))
    client.release(client.encode(ask(image(files.picture(20, 128, 128)))).handoff)
    with half_encoded(client, encoder, 0, request) as (handoff, go_on):
        asked = Asked(bench, handoff)
        await asked.computes(handoff.items[1].runs[0].offset)
        go_on()
        assert is_right(bench.finish()[asked.name], qwen.oracle.answer(request))


@TRANSPORTS
async def test_prefill_starts_within_a_video_and_a_second_request_reuses_its_work(
    bench, client, encoder, qwen, files, use, transport
):
    use(transport)
    request = long_video(files, 30 + len(transport))
    with half_encoded(client, encoder, 512, request) as (handoff, go_on):
        first, second = Asked(bench, handoff), Asked(bench, handoff)
        await first.computes(pads_of(handoff)[512])
        go_on()
        outputs, expected = bench.finish(), qwen.oracle.answer(request)
    assert all(is_right(output, expected) for output in outputs.values())
    assert outputs[second.name].num_cached_tokens >= pads_of(handoff)[1024] // 32 * 32
    assert first.rows_fetched + second.rows_fetched == 1280


def test_only_a_stretch_of_a_leased_item_must_fit_a_step(bench, client, files):
    target = replace(bench.target, max_item_rows=512)
    with client.encode(long_video(files, 0)) as leased:
        render(leased, target, greedy())
        with refused("limit.item_rows", "has 1280 rows"):
            render(client.fetch(leased), target, greedy())


async def test_a_worker_keeps_nothing_of_a_handoff_once_its_request_has_ended(bench, client, short):
    with client.encode(short[0]) as handoff:
        bench.run(bench.render(handoff))
    bench.forget()

    def has_no_fetch():
        gc.collect()
        frames = (each for each in gc.get_objects() if type(each) is FrameType)
        return not any(frame.f_code is Fetcher._hold.__code__ for frame in frames)

    await eventually(has_no_fetch)


def test_a_pruned_video_is_right_across_its_stretches(bench, client, qwen, files):
    request = long_video(files, 0, video_pruning_rate=0.3)
    with client.encode(request) as handoff:
        assert handoff.items[0].num_pads > 512
        assert bench.run(bench.render(handoff)).differences(qwen.oracle.answer(request)) == []


def test_requests_about_one_clip_share_a_copy_where_another_clip_has_no_room(
    bench, client, encoder, qwen, files
):
    requests = [long_video(files, 0) for _ in range(3)]
    for number, request in enumerate(requests):  # so that they share no KV
        request["messages"].insert(0, turn("system", str(number)))
    before = encoder.rows_sent
    with ExitStack() as stack:
        handoffs = [stack.enter_context(client.encode(each)) for each in requests]
        other = stack.enter_context(client.encode(long_video(files, 1)))
        sharing = [Asked(bench, handoff) for handoff in handoffs]
        bench.compute()
        crowded_out = Asked(bench, other)
        outputs = bench.finish()
        assert crowded_out.failure == "overload.held_bytes"
        assert encoder.rows_sent - before == 1280
        bench.until_nothing_is_held()
        assert bench.run(bench.render(other)).output.outputs[0].finish_reason == "length"
    for asked, request in zip(sharing, requests, strict=True):
        assert is_right(outputs[asked.name], qwen.oracle.answer(request))


@pytest.mark.parametrize("fate", ["aborted", "disconnected"])
async def test_a_request_goes_on_with_its_own_lease_when_the_one_that_was_fetching_ends(
    bench, client, encoder, qwen, files, use, fate
):
    use("grpc")
    request = long_video(files, 50 + len(fate))
    is_cut = False
    async with relay(lambda: encoder.address, lambda data, _: None if is_cut else data) as address:
        with (
            half_encoded(client, encoder, 512, request) as (theirs, go_on),
            client.encode(request, early=True) as ours,
        ):
            first = Asked(bench, edit(theirs, "items.0.rows.source.address", address))
            await first.computes(pads_of(theirs)[512])
            second = Asked(bench, ours)
            await eventually(lambda: bench.engine.step() or num_holders() == 2)
            client.release(theirs)
            if fate == "aborted":
                bench.engine.abort_request([first.name])
            else:
                is_cut = True
            go_on()
            outputs = {}

            def have_ended():
                outputs.update({each.request_id: each for each in bench.engine.step()})
                return not bench.engine.has_unfinished_requests()

            await eventually(have_ended)
    assert is_right(outputs[second.name], qwen.oracle.answer(request))
    assert 0 < second.rows_fetched <= 1280 - 512
    assert fate == "aborted" or first.failure in ("fetch.encoder_lost", "lease.not_found")


def test_a_claimed_key_opens_neither_the_rows_nor_the_kv_of_a_running_request(
    bench, client, qwen, files
):
    first, other = (ask(image(files.picture(seed, 256, 256)), max_tokens=40) for seed in (6, 7))
    with client.encode(first) as theirs, client.encode(other) as ours:
        with client.encode(first) as released:
            pass
        running = Asked(bench, theirs, 40)
        bench.compute()
        forged = Asked(bench, edit(ours, "items.0.content_key", theirs.items[0].content_key))
        lost = Asked(bench, released)
        # The prompt names their rows, and the order that goes with it has a good lease for ours.
        crossed = bench.add((bench.render(theirs)[0], bench.render(ours)[1]))
        bare = bench.add((bench.render(theirs)[0], greedy()))
        outputs = bench.finish()
    assert (forged.failure, lost.failure) == ("lease.content_mismatch", "lease.not_found")
    for name in (forged.name, lost.name, crossed, bare):
        [answer] = outputs[name].outputs
        assert (answer.finish_reason, list(answer.token_ids)) == ("error", [])
    assert is_right(outputs[running.name], qwen.oracle.answer(first))
