"""The public functions around a caller's own engines. The `trt` fixture audits every handle."""

import re
import shutil
from dataclasses import replace

import msgpack
import pytest
import torch

from mmhandoff.adapters import trtllm
from mmhandoff.adapters.trtllm import handles
from mmhandoff.core import Grid, Lease, from_bytes, to_bytes
from tests.support.layouts import edit
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.refusals import refused
from tests.support.services import ROOT
from tests.trtllm.prompts import (
    TRANSCEIVER,
    both_flavours,
    clip,
    differences,
    every_flavour,
    expected,
    greedy,
    logprobs,
    picture,
    prompt,
)
from tests.trtllm.stand_in.handles import LEDGER, SharedTensorContainer


@pytest.fixture
def inputs(model):
    return prompt(model, video=[clip()])


@pytest.fixture
def handoff(trt, inputs):
    return trtllm.encode(trt.encoder(), inputs)


def test_the_engines_own_handoff_rebuilds_the_prompt_and_ours_does_not(trt, model, inputs, handoff):
    wanted = expected(model, inputs)
    assert differences(trt.llm().generate_async(inputs, greedy()).result(), wanted) == []

    params = trt.encoder().generate_async(inputs).result().disaggregated_params
    params.request_type = "context_and_generation"
    text = {"prompt": inputs["prompt"]}
    faulty = trt.llm().generate_async(text, greedy(), disaggregated_params=params).result()
    lost = sum(group.timestamp_tokens.length for group in handoff.items[0].groups) + 2
    assert len(faulty.prompt_token_ids) == len(wanted.prompt) - lost
    assert {"prompt", "logprobs"} <= set(differences(faulty, wanted))

    assert differences(trtllm.generate_async(trt.llm(), handoff, greedy()).result(), wanted) == []


@both_flavours
@pytest.mark.parametrize(
    "media",
    [
        {"video": [clip(0), clip(1, [0, 7, 9], 96, 32)]},
        {"image": [picture(0), picture(1, 96, 64)]},
    ],
    ids=["videos", "images"],
)
def test_several_items_match_transformers_and_the_engines_own_layout(trt, model, media):
    inputs, llm, whole = prompt(model, **media), trt.llm(), trt.llm()
    handoff = from_bytes(to_bytes(trtllm.encode(trt.encoder(), inputs)))
    wanted = expected(model, inputs)
    assert handoff.mrope.positions.array().tolist() == wanted.positions
    assert differences(trtllm.generate_async(llm, handoff, greedy()).result(), wanted) == []

    whole.generate_async(inputs, greedy(1)).result()
    ours, theirs = (
        vars(each.requests[0].spans) | {"multimodal_hashes": 0} for each in (llm, whole)
    )
    assert ours == theirs


def test_a_handoff_has_the_processors_grid_and_the_frames_times(handoff):
    [item] = handoff.items
    assert (item.grid, [group.timestamp for group in item.groups]) == (Grid(2, 4, 6), [0.5, 9.5])
    assert not handoff.extensions


@pytest.mark.parametrize("flavour", ["fixed"])
def test_a_fixed_release_gets_its_layout_field_and_must_honour_it(trt, handoff):
    llm = trt.llm()
    preprocess = llm.preprocess

    def shortening(inputs, disaggregated_params):
        layout = disaggregated_params.multimodal_input_layout
        assert layout.prompt_token_ids == list(handoff.token_ids)
        made = preprocess(inputs, disaggregated_params=disaggregated_params)
        return replace(made, prompt_token_ids=made.prompt_token_ids[:-1])

    llm.preprocess = shortening
    with refused("engine.prompt_rebuilt"):
        trtllm.generate_async(llm, handoff)
    assert llm.requests == []


@pytest.mark.parametrize("flavour", ["old"])
def test_an_old_release_is_refused_by_name(trt, inputs):
    for call in (
        lambda: trtllm.encode(trt.encoder(), inputs),
        lambda: trtllm.generate_async(trt.llm(), None),
        trt.encoder_back_end,
        trt.prefill_back_end,
    ):
        with refused("engine.unsupported", "1.2.1", "1.3.0rc25"):
            call()


@both_flavours
def test_a_handoff_can_be_submitted_again_and_to_another_engine(trt, model, inputs, handoff):
    one, wanted = trt.llm(), expected(model, inputs)
    pending = [trtllm.generate_async(llm, handoff, greedy()) for llm in (one, one, trt.llm())]
    assert [differences(each.result(), wanted) for each in pending] == [[]] * 3
    assert [each.cached_tokens for each in pending] == [0, len(wanted.prompt) - 1, 0]


@pytest.mark.parametrize("flavour", ["nested"])
def test_a_release_without_the_fields_that_hold_handles_is_refused_by_name(trt, inputs):
    for call in (lambda: trtllm.encode(trt.encoder(), inputs), trt.prefill_back_end):
        with refused("engine.unsupported", "2.0.0.dev0", "multimodal_embedding_handles"):
            call()


def test_an_encoder_whose_worker_is_in_this_process_is_refused(
    trt, model, inputs, handoff, monkeypatch
):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    for call in (lambda: trtllm.encode(trt.encoder(), inputs), trt.encoder_back_end):
        with refused("setting.invalid", "TLLM_WORKER_USE_SINGLE_PROCESS"):
            call()
    output = trtllm.generate_async(trt.llm(), handoff, greedy()).result()
    assert differences(output, expected(model, inputs)) == []


@both_flavours
@pytest.mark.parametrize("earlier", ["nothing", "a success", "a failure"])
def test_an_image_is_encoded_at_any_size_whatever_came_before(trt, model, earlier):
    encoder, plain = trt.encoder(), prompt(model, image=[picture()])
    if earlier == "a success":
        theirs = encoder.generate_async(plain).result().disaggregated_params
        handles.discard(theirs.multimodal_embedding_handles + handles.mrope_handles(theirs))
    elif earlier == "a failure":
        with pytest.raises(ValueError, match="aspect ratio"):
            encoder.generate_async(prompt(model, image=[picture(0, 32, 6464)]))
    hashes = encoder.input_processor.multimodal_hashing_supported
    small = plain | {"mm_processor_kwargs": {"size": {"shortest_edge": 1, "longest_edge": 2048}}}
    for inputs, num_rows in [(small, 1), (plain, 6)]:
        handoff = trtllm.encode(encoder, inputs)
        output = trtllm.generate_async(trt.llm(), handoff, greedy()).result()
        assert handoff.items[0].num_pads == num_rows
        assert differences(output, expected(model, inputs)) == []
    assert encoder.input_processor.multimodal_hashing_supported is hashes


def test_a_content_key_follows_an_items_own_pixels_times_and_salt(trt, model):
    encoder = trt.encoder()

    def keys(*videos, **options):
        handoff = trtllm.encode(encoder, prompt(model, video=list(videos)), **options)
        return [item.content_key for item in handoff.items]

    first, second = keys(clip(0), clip(1))
    assert keys(clip(1), clip(0)) == [second, first]
    others = keys(clip(0, [0, 1, 2, 3])) + keys(clip(0), cache_salt="tenant")
    assert len({first, second, *others}) == 4


def test_the_tower_has_a_budget_of_its_own(trt, model):
    inputs = prompt(model, image=[picture(0, 256, 256)])  # 256 patches, and 64 pads
    encoder = trt.encoder(max_num_tokens=200, encoder_max_num_tokens=256)
    assert trtllm.encode(encoder, inputs).items[0].num_pads == 64
    for name, room, other in [("encoder_max_num_tokens", 255, 999), ("max_num_tokens", 64, 999)]:
        limits = {"max_num_tokens": other, "encoder_max_num_tokens": other} | {name: room}
        encoder = trt.encoder(**limits)
        with refused("limit.engine_tokens", f"its {name} is {room}"):
            trtllm.encode(encoder, inputs)
        assert encoder.requests == []


def test_the_pixels_of_a_request_that_the_encoders_worker_refuses_are_freed(trt, inputs):
    encoder = trt.encoder()
    encoder.real_max_seq_len = 10
    with refused("engine.request_failed", "default_max_tokens"):
        trtllm.encode(encoder, inputs)
    assert set(LEDGER.opens) == {1}


def test_bfloat16_rows_arrive_bit_for_bit(trt, model, inputs, tmp_path):
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    Oracle(tmp_path, torch.bfloat16).model.save_pretrained(tmp_path)
    handoff = trtllm.encode(trt.encoder(tmp_path), inputs)
    assert handoff.items[0].rows.dtype == "bfloat16"
    ours = trtllm.generate_async(trt.llm(tmp_path), handoff, greedy()).result()
    assert logprobs(ours) == logprobs(trt.llm(tmp_path).generate_async(inputs, greedy()).result())


@pytest.mark.parametrize(
    ("rule", "path", "value", "arguments"),
    [
        ("mrope.length_mismatch", "token_ids", lambda ids: ids[:-1], {}),
        ("mrope.missing", "mrope", None, {}),
        ("model.mismatch", "model.vision_digest", "other", {}),
        ("argument.invalid", "items.0.rows.source", Lease("id", "encoder:1"), {}),
        ("limit.prompt_tokens", "cache_salt", "", {"max_seq_len": 20}),
        ("limit.engine_tokens", "cache_salt", "", {"max_num_tokens": 20}),
    ],
)
def test_a_refused_handoff_exports_nothing_and_reaches_no_engine(
    trt, handoff, rule, path, value, arguments
):
    llm, before = trt.llm(**arguments), len(LEDGER.opens)
    with refused(rule):
        trtllm.generate_async(llm, edit(handoff, path, value))
    assert (llm.requests, len(LEDGER.opens)) == ([], before)


def test_a_compatible_digest_and_a_chunked_prompt_are_let_in(trt, handoff):
    llm = trt.llm(max_num_tokens=20, enable_chunked_prefill=True)
    other = edit(handoff, "model.vision_digest", "other")
    output = trtllm.generate_async(llm, other, greedy(), compatible_digests=["other"]).result()
    assert len(output.outputs[0].token_ids) == 4


@both_flavours
def test_the_handles_of_a_request_that_the_engine_does_not_take_are_opened(trt, inputs, handoff):
    llm, encoder, before = trt.llm(), trt.encoder(), len(LEDGER.opens)
    llm.is_dead = encoder.is_dead = True
    with refused("engine.dead", "shutting down"):
        trtllm.generate_async(llm, handoff)
    assert LEDGER.opens[before:] == [1, 1, 1]
    with refused("engine.dead"):
        trtllm.encode(encoder, inputs)


def test_an_export_that_fails_halfway_frees_those_before_it(trt, handoff, monkeypatch):
    dump, before = SharedTensorContainer.dump_to_dict, len(LEDGER.opens)

    def until_full(container):
        if len(LEDGER.opens) == before + 2:
            raise RuntimeError("No space left on device")
        return dump(container)

    monkeypatch.setattr(SharedTensorContainer, "dump_to_dict", until_full)
    with refused("engine.request_failed", "No space left"):
        trtllm.generate_async(trt.llm(), handoff)
    assert LEDGER.opens[before:] == [1, 1]


def test_the_audit_sees_an_unopened_handle_and_one_bad_handle_strands_no_other(trt):
    exports = handles.Exports()
    first, last = exports.add(torch.ones(2)), exports.add(torch.ones(3))
    assert len(LEDGER.problems()) == 4  # two counts, and two files
    with pytest.raises(ValueError, match="no method"):
        handles.open_all([first, {"method_key": 7}, last])
    assert LEDGER.opens == [1, 1]


def without(video, name):
    return replace(video, metadata={k: v for k, v in video.metadata.items() if k != name})


@pytest.mark.parametrize(
    ("rule", "change", "arguments"),
    [
        ("argument.invalid", {"multi_modal_data": {}}, {}),
        ("argument.invalid", {"multi_modal_data": {"video": [clip()], "image": [picture()]}}, {}),
        ("options.invalid", {"mm_processor_kwargs": {}}, {}),
        ("frames.times_missing", {"multi_modal_data": {"video": [without(clip(), "fps")]}}, {}),
        (
            "frames.invalid",
            {"multi_modal_data": {"video": replace(clip(), frames=[picture()])}},
            {},
        ),
        ("media.unprocessable", {"multi_modal_data": {"video": [clip(0, [0, 1], 32, 6464)]}}, {}),
        ("limit.engine_tokens", {}, {"max_num_tokens": 47}),
        ("limit.prompt_tokens", {}, {"max_seq_len": 20}),
    ],
)
def test_a_prompt_that_would_fail_or_be_mistimed_never_reaches_the_tower(
    trt, inputs, rule, change, arguments
):
    encoder = trt.encoder(**arguments)
    with refused(rule):
        trtllm.encode(encoder, inputs | change)
    assert encoder.requests == []


@every_flavour
def test_a_decode_worker_carries_on_from_plain_values(trt, model, inputs, handoff):
    sampling, wanted = greedy(), expected(model, inputs)
    first = trtllm.generate_async(trt.llm(**TRANSCEIVER), handoff, sampling, context_only=True)
    with refused("argument.invalid", "not finished"):
        trtllm.decode_state(first)
    state = trtllm.decode_state(first.result())
    assert trtllm.decode_state(first) == state
    assert b"handle" not in state

    rest = trtllm.decode_async(trt.llm(**TRANSCEIVER), handoff, state, sampling).result()
    assert rest.outputs[0].token_ids == wanted.token_ids
    assert logprobs(first) + logprobs(rest) == pytest.approx(wanted.logprobs, abs=TOLERANCE)


def test_a_decode_state_that_is_damaged_or_for_another_prompt_is_refused(trt, handoff):
    llm, decoder = trt.llm(**TRANSCEIVER), trt.llm(**TRANSCEIVER)
    state = trtllm.decode_state(trtllm.generate_async(llm, handoff, context_only=True).result())
    changes = [
        {"prompt": b"another"},
        {"mrope_position_ids_handle": {"method_key": 2}},
        {"first_gen_tokens": [10**6]},
        {"first_gen_tokens": []},
        {"ctx_request_id": -1},
        {"opaque_state": "text"},
    ]
    edited = [msgpack.packb(msgpack.unpackb(state) | change) for change in changes]
    for damaged in [*edited, state[:-1], b"\x01", None]:
        with refused("argument.invalid", "decode state"):
            trtllm.decode_async(decoder, handoff, damaged)
    assert decoder.requests == []
    with refused("setting.invalid", "cache_transceiver_config"):
        trtllm.decode_async(trt.llm(), handoff, state)
    with refused("setting.invalid", "cache_transceiver_config"):
        trtllm.generate_async(trt.llm(), handoff, context_only=True)


@every_flavour
def test_the_examples_in_the_manual_run(trt, model, inputs):
    page = (ROOT / "docs/tensorrt-llm.md").read_text()
    mended, split = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"enc": trt.encoder(), "llm": trt.llm(**TRANSCEIVER), "mm": inputs, "sp": greedy()}
    names["decode_llm"], wanted = trt.llm(**TRANSCEIVER), expected(model, inputs)
    exec(mended, names)
    assert differences(names["out"], wanted) == []
    exec(split, names)
    assert names["rest"].outputs[0].token_ids == wanted.token_ids
