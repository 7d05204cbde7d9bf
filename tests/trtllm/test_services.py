"""The back ends behind the real services and sockets. The `trt` fixture audits every handle."""

import asyncio
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from mmhandoff.adapters.trtllm import encoder, handles, inputs
from mmhandoff.adapters.trtllm.sampling import sampling_params
from mmhandoff.client import Frames
from mmhandoff.core import Grid, InternalError, LeaseLostError, Limits, TensorHandle
from mmhandoff.core.positions import with_implied_positions
from mmhandoff.core.sampling import Sampling
from mmhandoff.server.encoder import item as item_module
from mmhandoff.transport.reader import RowReader
from tests.support.chats import ask, image, noise, video
from tests.support.layouts import edit
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import eventually, here
from tests.support.watching import watch
from tests.trtllm.prompts import TRANSCEIVER, both_flavours, every_flavour
from tests.trtllm.stand_in import worker
from tests.trtllm.stand_in.handles import LEDGER, SharedTensorContainer


@pytest.fixture
def engine(trt):
    return trt.prefill_back_end()


@pytest.fixture
def question(files):
    return ask(image(files.picture()), "What is this?")


@both_flavours
async def test_mixed_text_only_and_sampled_prompts_at_once_match_transformers(client, model, files):
    drawn = files.mixed(temperature=1.5, top_k=20, top_p=0.9, seed=3, cache_salt="drawn")
    requests = [files.mixed(), ask("What is in this?"), drawn]
    answers = await asyncio.gather(*(client.chat(each).result() for each in requests))
    wanted = [model.oracle.answer(each) for each in requests]
    assert list(map(differences, answers, wanted)) == [[]] * 3
    assert {"token_ids", "logprobs"} <= set(differences(answers[0], wanted[2]))


@both_flavours
async def test_a_pruned_prompt_matches_transformers(client, model, files):
    request = files.mixed(video_pruning_rate=0.5)
    answer = await client.chat(request).result()
    assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
async def test_other_families_match_transformers(trt, models, files, family):
    other, request = models(family), files.mixed(max_tokens=2)
    settings = {"folder": other.folder}
    async with here(trt.encoder_back_end(settings), trt.prefill_back_end(settings)) as client:
        answer = await client.chat(request).result()
    assert differences(answer, other.oracle.answer(request)) == []


@pytest.mark.parametrize(
    ("times", "timestamps"), [([0.15], [0.15]), ([0.0, 0.1, 5.3], [0.05, 5.3])]
)
async def test_frames_keep_their_own_times_and_typed_text_stays_text(
    client, model, times, timestamps
):
    frames = Frames(noise(0, len(times), 64, 64), times=times)
    request = ask("<|video_pad|>", {"type": "video", "video": frames})
    handoff = (await client.encode(request)).handoff
    [item] = handoff.items
    assert [group.timestamp for group in item.groups] == timestamps
    text = model.oracle.processor.decode(handoff.token_ids)
    assert f"user\n<|video_pad|><{timestamps[0]:.1f} seconds><|vision_start|>" in text
    assert handoff.token_ids.count(handoff.model.format.video_pad_id) == 4 * len(timestamps)


async def test_parts_have_their_own_options_and_a_video_may_be_a_list(client, files):
    picture = files.picture(0, 256, 128)
    request = ask(
        image(picture) | {"max_pixels": 128 * 64},
        video(files.clip(0, 256, 128, count=60)) | {"fps": 1, "max_pixels": 128 * 64},
        {"type": "video", "video": [picture] * 4, "fps": 1},
    )
    async with await client.encode(request) as handoff:
        grids = [item.grid for item in handoff.items]
    assert grids == [Grid(1, 4, 8), Grid(3, 4, 8), Grid(2, 8, 16)]


async def test_the_salt_reaches_the_engines_cache(client, engine, question):
    salted = [question | {"cache_salt": salt} for salt in ("a", "b", "a")]
    usages = [(await client.chat(each).result()).usage for each in salted]
    assert [usage.cached_tokens for usage in usages] == [0, 0, usages[2].prompt_tokens - 1]
    assert [request.salt for request in engine._llm.requests] == ["a", "b", "a"]
    assert (await client.prefill_info()).prefix_reuse and not engine._llm.has_tower


async def other_rows(client, handoff):
    inline = await client.fetch(handoff)
    return edit(inline, "items.0.rows", TensorHandle.inline(-inline.items[0].rows.array()))


async def other_grid(client, handoff):
    return with_implied_positions(edit(handoff, "items.0.grid", Grid(1, 6, 4)))


@pytest.mark.parametrize("alter", [other_rows, other_grid])
@pytest.mark.parametrize("is_control", [False, True])
async def test_an_edited_handoff_does_not_spoil_the_next_callers_answer(
    client, model, question, alter, is_control, monkeypatch
):
    def as_claimed(checked):
        return [list(item.content_key[:8]) for item in checked.handoff.items]

    if is_control:
        monkeypatch.setattr(inputs, "hash_words", as_claimed)
    async with await client.encode(question) as handoff:
        await client.generate(await alter(client, handoff), question).result()
        answer = await client.generate(handoff, question).result()
    assert ("logprobs" in differences(answer, model.oracle.answer(question))) == is_control


async def test_a_bad_handoff_fails_alone_before_the_engine(client, engine, model, question):
    async with await client.encode(question) as handoff:
        with refused("lease.content_mismatch"):
            await client.generate(edit(handoff, "items.0.content_key", b"x"), question).result()
        with refused("mrope.length_mismatch"):
            await client.generate(replace(handoff, token_ids=handoff.token_ids[1:])).result()
        assert engine._llm.requests == []
        answer = await client.generate(handoff, question).result()
    assert differences(answer, model.oracle.answer(question)) == []


async def test_rows_that_were_overwritten_while_they_were_copied_are_not_submitted(
    client, engine, question, monkeypatch
):
    def overwritten(_):
        raise LeaseLostError("lease.slot_reused", "the slot holds other rows")

    async with await client.encode(question) as handoff:
        monkeypatch.setattr(RowReader, "verify", overwritten)
        before = len(LEDGER.opens)
        with refused("lease.slot_reused"):
            await client.generate(handoff, question).result()
    assert (engine._llm.requests, LEDGER.opens[before:]) == ([], [1, 1, 1])


async def test_tokens_stream_and_a_caller_that_leaves_aborts_its_request(client, engine, question):
    llm = engine._llm
    llm.gate = threading.Semaphore(2)
    async with client.chat(question | {"max_tokens": 50}) as stream:
        deltas = [await anext(stream), await anext(stream)]
        assert [len(delta.token_ids) for delta in deltas] == [1, 1]
        assert not llm.requests[0].output.aborted()
    await eventually(llm.requests[0].output.aborted)


async def test_a_caller_that_leaves_during_the_export_strands_no_handle(
    client, engine, question, monkeypatch
):
    reached, go_on, export = threading.Event(), threading.Event(), inputs.export_mrope
    ended, generate = asyncio.Event(), engine.generate

    def slowly(*arguments):
        reached.set()
        go_on.wait()
        return export(*arguments)

    async def cancelled(*arguments):
        first = asyncio.ensure_future(anext(generate(*arguments)))
        await eventually(reached.is_set)
        first.cancel()
        go_on.set()
        await asyncio.wait([first])
        ended.set()
        yield first.result()

    monkeypatch.setattr(inputs, "export_mrope", slowly)
    monkeypatch.setattr(engine, "generate", cancelled)
    async with await client.encode(question) as handoff, client.generate(handoff) as stream:
        before = len(LEDGER.opens)
        reading = asyncio.ensure_future(stream.result())
        await ended.wait()
        await stream.cancel()
        await asyncio.gather(reading, return_exceptions=True)
    assert (engine._llm.requests, LEDGER.opens[before:]) == ([], [1, 1, 1])


async def test_an_answer_ends_at_any_end_token_or_a_stop_string(trt, model, question, tmp_path):
    wanted = model.oracle.answer(question)
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    GenerationConfig(eos_token_id=[model.oracle.end, wanted.token_ids[2]]).save_pretrained(tmp_path)
    settings = {"folder": tmp_path}
    encoder = trt.encoder_back_end()
    async with here(encoder, trt.prefill_back_end(settings, stream_interval=2)) as client:
        answer = await client.chat(question).result()
        assert (list(answer.token_ids), answer.finish_reason) == (wanted.token_ids[:3], "stop")
        stopped = await client.chat(question | {"stop": [wanted.text[0]]}).result()
        assert (stopped.text, stopped.finish_reason) == ("", "stop")
    # With context_only, such an answer leaves nothing for a decode worker.
    GenerationConfig(eos_token_id=wanted.token_ids[0]).save_pretrained(ended := tmp_path / "ended")
    for path in set(model.folder.iterdir()) - {model.folder / "generation_config.json"}:
        shutil.copy(path, ended)
    engine = trt.prefill_back_end({"folder": ended}, context_only=True, **TRANSCEIVER)
    async with here(encoder, engine) as client:
        answer = await client.chat(question).result()
    assert (answer.finish_reason, answer.extensions) == ("stop", {})


async def test_extreme_sampling_options_fit_the_engines_types(client, engine):
    extremes = [{"seed": -1, "top_k": 2**32 - 1}, {"top_p": 1e-300}]
    for options in [*extremes, {"temperature": 1e-300}, {"temperature": 1}, {"temperature": 1}]:
        assert (await client.chat(ask("What", max_tokens=1, **options)).result()).token_ids
    *_, one, two = engine._llm.requests
    assert one.sampling.seed != two.sampling.seed
    sampling_params(Sampling(temperature=1e300), 300, 1).bind()  # only the SDK refuses this


@every_flavour
async def test_a_prompt_past_a_limit_that_the_worker_kept_to_itself_frees_its_handles(
    client, engine, question
):
    engine._llm.real_max_seq_len = 10
    with refused("limit.prompt_tokens", "KV cache"):
        await client.chat(question).result()
    engine._llm.too_long = "words that no release has used yet"
    with refused("engine.request_failed", "no release"):
        await client.chat(question).result()
    assert LEDGER.problems() == []


async def test_a_refusal_that_comes_after_its_caller_has_left_frees_its_handles(
    client, engine, question
):
    llm, go_on = engine._llm, threading.Event()
    llm.real_max_seq_len = 10
    llm._worker.submit(go_on.wait, 30)
    async with client.chat(question) as stream:
        reading = asyncio.ensure_future(stream.result())
        await eventually(lambda: llm.requests)
        await stream.cancel()
        await asyncio.gather(reading, return_exceptions=True)
    await eventually(llm.requests[0].output.aborted)
    go_on.set()
    await eventually(lambda: LEDGER.problems() == [])


async def test_an_image_of_another_size_and_a_refused_first_item_do_no_harm(client, model, files):
    with refused("media.unprocessable"):
        await client.encode(ask(image(files.picture(0, 6464, 32))))
    for options in ({}, {"size": {"shortest_edge": 1, "longest_edge": 2048}}):
        request = ask(image(files.picture()), "What is this?", mm_processor_kwargs=options)
        assert differences(await client.chat(request).result(), model.oracle.answer(request)) == []


@pytest.mark.parametrize("interval", [0, 8])
async def test_a_hybrid_model_reports_the_reuse_that_its_worker_has(trt, models, interval):
    settings = {"folder": models("qwen3_5").folder}
    cache = {"mamba_state_config": {"periodic_snapshot_interval": interval}}
    engine = trt.prefill_back_end(settings, kv_cache_config=cache, max_seq_len=64)
    async with here(trt.encoder_back_end(settings), engine) as client:
        for _ in range(2):
            usage = (await client.chat(ask("What is this?", max_tokens=1)).result()).usage
        reported = (await client.prefill_info()).prefix_reuse
    assert reported == (usage.cached_tokens > 0) == (interval > 0)


async def test_a_failure_in_the_worker_fails_one_request(client, question, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("CUDA out of memory")

    for name, rule, fault in [
        ("encode", "engine.request_failed", out_of_memory),
        ("next_logits", "engine.request_failed", out_of_memory),
        ("next_logits", "engine.not_finite", lambda *_: torch.full((1000,), torch.nan)),
    ]:
        with monkeypatch.context() as patch, refused(rule):
            patch.setattr(worker, name, fault)
            await client.chat(question).result()
    assert len((await client.chat(question).result()).token_ids) == 4


async def test_wrong_positions_from_the_engines_encoder_are_refused(trt, question):
    back_end = trt.encoder_back_end()
    run = back_end._encoder._run

    def shifted(request, data):
        data["mrope_config"]["mrope_position_ids"][1, 0, 2] += 1
        return run(request, data)

    back_end._encoder._run = shifted
    async with here(back_end) as client:
        with refused("mrope.position_mismatch", "TensorRT-LLM's encoder"):
            await client.encode(question)


async def test_rows_are_copied_once_to_their_slot_and_once_to_the_engines_handle(
    client, question, monkeypatch
):
    opened, copied, lent, exported = (
        watch(monkeypatch, *each)
        for each in [
            (handles, "open_all", lambda tensors, _: tensors[0].data_ptr()),
            (encoder, "copy_rows", lambda _, target, source: source.data_ptr()),
            (RowReader, "read", lambda rows, *_: rows[0].ctypes.data),
            (SharedTensorContainer, "from_tensor", lambda _, tensor: tensor.data_ptr()),
        ]
    )
    inlined = watch(monkeypatch, TensorHandle, "inline", lambda handle, _: handle.dtype)
    stored = watch(monkeypatch, item_module, "store_rows", lambda *_: True)
    await client.chat(question).result()
    assert (len(copied), copied, stored) == (1, opened, [])
    assert inlined and "float32" not in inlined  # positions only
    assert len(lent) == 1 and lent[0] in exported


@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("rows.not_finite", lambda rows: rows * torch.nan),
        ("rows.count_mismatch", lambda rows: rows[:1].clone()),
        ("rows.dtype_mismatch", lambda rows: rows.half()),
    ],
)
async def test_wrong_rows_from_the_engines_encoder_are_refused(
    client, question, monkeypatch, rule, spoil
):
    def open_all(given, open_all=handles.open_all):
        rows, *mrope = open_all(given)
        return [spoil(rows), *mrope]

    monkeypatch.setattr(handles, "open_all", open_all)
    with refused(rule, kind=InternalError):
        await client.encode(question)


async def test_an_item_that_is_refused_before_the_tower_leaves_nothing(trt, files):
    back_end = trt.encoder_back_end({"limits": Limits(max_video_pixels=10**6)}, max_num_tokens=64)
    huge = {"size": {"shortest_edge": 10**11, "longest_edge": 10**12}}
    async with here(back_end) as client:
        with refused("limit.engine_tokens", "72", "64"):
            await client.encode(ask(image(files.picture()), video(files.clip())))
        with refused("limit.video_pixels"):
            await client.encode(ask(video(files.clip()), mm_processor_kwargs=huge))
    assert back_end._encoder.requests == [] and LEDGER.opens


async def test_an_aborted_context_only_request_frees_the_handles_that_come_back(trt, question):
    engine = trt.prefill_back_end(context_only=True, **TRANSCEIVER)
    llm = engine._llm
    llm.gate = threading.Semaphore(0)
    async with here(trt.encoder_back_end(), engine) as client, client.chat(question) as stream:
        reading = asyncio.ensure_future(stream.result())
        await eventually(lambda: llm.requests)
        await stream.cancel()
        await asyncio.gather(reading, return_exceptions=True)
        await eventually(llm.requests[0].output.aborted)
        before = len(LEDGER.opens)
        llm.gate.release()
        await eventually(lambda: LEDGER.opens[before:] == [1, 1])
    assert LEDGER.stalls == 0


def test_engine_arguments_are_passed_through_and_its_log_avoids_standard_output(trt, capfd):
    engine = trt.prefill_back_end(max_seq_len=99, kv_cache_config={"enable_block_reuse": False})
    assert (engine.context_tokens, engine.prefix_reuse) == (99, False)
    printed = capfd.readouterr()
    assert "[TensorRT-LLM]" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("phrase", "settings", "arguments"),
    [
        ("max_num_token", {}, {"max_num_token": 1}),
        ("tokenizer", {}, {"tokenizer": "other"}),
        ("CUDA_VISIBLE_DEVICES", {"device": "cuda:1"}, {}),
        ("float32", {"dtype": "float16"}, {}),
        ("true or false", {}, {"context_only": "yes"}),
        ("cache_transceiver_config", {}, {"context_only": True}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_at_start_up(trt, phrase, settings, arguments):
    with refused("setting.invalid", phrase):
        trt.prefill_back_end(settings, **arguments)


def test_a_type_that_the_engine_does_not_split_is_refused_at_start_up(trt, models):
    for start in (trt.encoder_back_end, trt.prefill_back_end):
        with refused("model.unsupported", "'qwen2_vl'", "no prefill apart"):
            start({"folder": models("qwen2_vl").folder})
