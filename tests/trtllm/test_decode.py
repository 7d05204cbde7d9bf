"""A separate decode worker, which takes from prefill only the KV blocks that it does not hold."""

from dataclasses import replace
from types import SimpleNamespace

import msgpack
import pytest

from mmhandoff.adapters import trtllm
from mmhandoff.adapters.trtllm.handles import Exports
from mmhandoff.adapters.trtllm.inputs import export_mrope
from mmhandoff.core import Grid, Lease, TensorHandle, check
from mmhandoff.core.positions import with_implied_positions
from tests.support.chats import ask, image
from tests.support.layouts import edit
from tests.support.oracle import TOLERANCE
from tests.support.refusals import refused
from tests.support.services import here
from tests.trtllm import decode_0_1_0
from tests.trtllm.prompts import (
    TRANSCEIVER,
    clip,
    every_flavour,
    expected,
    greedy,
    logprobs,
    picture,
    prompt,
)
from tests.trtllm.stand_in.handles import LEDGER

BLOCK = 4


@pytest.fixture
def decoder(trt):
    return trt.llm(kv_cache_config={"tokens_per_block": BLOCK}, **TRANSCEIVER)


@pytest.fixture
def prefill(trt):
    llm = trt.llm(**TRANSCEIVER)
    return lambda handoff: trtllm.generate_async(llm, handoff, context_only=True).result()


@pytest.fixture
def pair(trt, model, request):
    """Two prompts with the same token ids and other pixels."""
    encoder, modality = trt.encoder(), getattr(request, "param", "image")
    make = {"image": picture, "video": clip}[modality]
    prompts = [prompt(model, **{modality: [make(seed)]}) for seed in (0, 1)]
    one, two = (
        SimpleNamespace(handoff=trtllm.encode(encoder, each), wanted=expected(model, each))
        for each in prompts
    )
    assert one.handoff.token_ids == two.handoff.token_ids
    return one, two


def is_right(rest, wanted):
    """The first token's log-prob is prefill's."""
    agrees = logprobs(rest) == pytest.approx(wanted.logprobs[1:], abs=TOLERANCE)
    return agrees and rest.outputs[0].token_ids == wanted.token_ids


def all_blocks(handoff):
    return (len(handoff.token_ids) - 1) // BLOCK * BLOCK


@every_flavour
@pytest.mark.parametrize("pair", ["image", "video"], indirect=True)
def test_other_media_of_the_same_size_is_not_answered_from_the_firsts_kv(prefill, decoder, pair):
    for case in (*pair, pair[0]):
        state = trtllm.decode_state(prefill(case.handoff))
        rest = trtllm.decode_async(decoder, case.handoff, state, greedy()).result()
        assert is_right(rest, case.wanted)
    assert rest.cached_tokens == all_blocks(case.handoff)


@pytest.mark.parametrize("reuses", [True, False])
def test_0_1_0_reads_the_state_and_without_hashes_is_right_only_with_reuse_off(
    trt, prefill, pair, reuses
):
    """With reuse, this is the negative control."""
    cache = {"tokens_per_block": BLOCK, "enable_block_reuse": reuses}
    decoder, found = trt.llm(kv_cache_config=cache, **TRANSCEIVER), []
    for case in pair:
        ids = list(case.handoff.token_ids)
        values = decode_0_1_0.read(trtllm.decode_state(prefill(case.handoff)), ids)
        for name, handle in export_mrope(check(case.handoff), Exports().add).items():
            values[f"{name}_handle"] = handle
        params = trt.package.DisaggregatedParams(request_type="generation_only", **values)
        rest = decoder.generate_async(
            {"prompt_token_ids": ids}, greedy(), disaggregated_params=params
        )
        found.append(is_right(rest.result(), case.wanted))
    assert found == [True, not reuses]


@every_flavour
def test_a_state_from_0_1_0_gives_the_right_answer_and_spoils_no_other(prefill, decoder, pair):
    def decode(case, handoff, write):
        output = prefill(case.handoff)
        trtllm.decode_state(output)
        rest = trtllm.decode_async(decoder, handoff, write(output), greedy()).result()
        assert is_right(rest, case.wanted)

    one, two = pair
    decode(one, one.handoff, decode_0_1_0.write)
    decode(two, two.handoff, decode_0_1_0.write)
    decode(two, one.handoff, decode_0_1_0.write)  # such a state cannot show the mix-up
    decode(one, one.handoff, trtllm.decode_state)


def test_a_state_is_refused_with_a_handoff_of_other_media_or_positions(prefill, decoder, pair):
    one, two = (case.handoff for case in pair)
    state = trtllm.decode_state(prefill(one))
    for other in (two, with_implied_positions(edit(one, "items.0.grid", Grid(1, 2, 12)))):
        with refused("argument.invalid", "decode state", "other media"):
            trtllm.decode_async(decoder, other, state)
    assert decoder.requests == []


def test_blocks_are_named_by_the_rows_that_prefill_ran_and_not_by_a_claim(prefill, decoder, pair):
    """Decode reads no rows, so it may be given the leased form of what prefill had inline."""
    one, two = pair
    leased = edit(one.handoff, "items.0.rows.source", Lease("id", "encoder:1"))
    edited = edit(
        one.handoff, "items.0.rows", TensorHandle.inline(two.handoff.items[0].rows.array())
    )
    for handoff, wanted in [(edited, two.wanted), (one.handoff, one.wanted)]:
        state = trtllm.decode_state(prefill(handoff))
        assert is_right(trtllm.decode_async(decoder, leased, state, greedy()).result(), wanted)


@pytest.mark.parametrize("hashes", [None, [], [[1] * 7], [[2**31] * 8], [[1.0] * 8], [1]])
def test_a_state_with_damaged_hashes_is_refused(prefill, decoder, pair, hashes):
    handoff = pair[0].handoff
    state = trtllm.decode_state(prefill(handoff))
    (name, (claims, _)), *rest = msgpack.unpackb(state, object_pairs_hook=list)
    damaged = msgpack.Packer().pack_map_pairs([(name, [claims, hashes]), *rest])
    with refused("argument.invalid", "decode state", "hash"):
        trtllm.decode_async(decoder, handoff, damaged)


@every_flavour
def test_a_salt_of_any_length_keeps_tenants_apart_in_both_workers(prefill, decoder, pair):
    case, hits = pair[0], []
    salts = ["é" * 128, "é" * 128 + "a", "é" * 128 + "b", "é" * 128 + "a"]
    for handoff in (replace(case.handoff, cache_salt=salt) for salt in salts):
        first = prefill(handoff)
        rest = trtllm.decode_async(decoder, handoff, trtllm.decode_state(first), greedy()).result()
        assert is_right(rest, case.wanted)
        hits.append((first.cached_tokens > 0, rest.cached_tokens > 0))
    assert hits == [(False, False)] * 3 + [(True, True)]
    assert decoder.requests[0].salt == salts[0]


@every_flavour
async def test_a_service_hands_over_media_and_text_and_opens_no_handle_on_its_loop(
    trt, decoder, model, files
):
    engine = trt.prefill_back_end(context_only=True, **TRANSCEIVER)
    questions = [ask(image(files.picture(seed)), "What is this?") for seed in (0, 1)]
    async with here(trt.encoder_back_end(), engine) as client:
        for request in (*questions, files.mixed(), ask("What is this?")):
            answer, wanted = await client.chat(request).result(), model.oracle.answer(request)
            assert list(answer.token_ids) == wanted.token_ids[:1]
            assert answer.finish_reason == "length"
            state = answer.extensions["trtllm.decode_state"]
            rest = trtllm.decode_async(decoder, answer.handoff, state, greedy())
            assert is_right(await rest.aresult(), wanted)
    assert LEDGER.stalls == 0


async def test_chunks_leak_the_engines_positions_for_media_but_not_for_text(trt, files):
    engine = trt.prefill_back_end(
        context_only=True, enable_chunked_prefill=True, max_num_tokens=8, **TRANSCEIVER
    )
    async with here(trt.encoder_back_end(), engine) as client:
        text = await client.chat(ask("What is this? " * 4, cache_salt="text")).result()
        assert text.usage.prompt_tokens > 8 and LEDGER.problems() == []
        media = await client.chat(ask(image(files.picture()))).result()
    assert LEDGER.free_the_leaked() == 2 * ((media.usage.prompt_tokens - 1) // 8) > 0


def test_prefill_in_the_callers_process_hands_over_and_warns_of_its_leak(
    trt, decoder, pair, monkeypatch, caplog
):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    case = pair[0]
    first = trtllm.generate_async(trt.llm(**TRANSCEIVER), case.handoff, context_only=True)
    state = trtllm.decode_state(first.result())
    assert is_right(
        trtllm.decode_async(decoder, case.handoff, state, greedy()).result(), case.wanted
    )
    assert "could not release" in caplog.text
    assert LEDGER.free_the_leaked() == 2
