"""Qwen's families, through both services, against transformers in one process."""

import shutil

import pytest
import torch

from tests.support.chats import ask, image, video
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import here
from tests.support.tiny_models import FAMILIES, read_weights, write_weights


@pytest.mark.parametrize("rate", [0, 0.5])
@pytest.mark.parametrize("family", FAMILIES)
async def test_a_mixed_prompt_matches_transformers(tiny, files, family, rate):
    model, request = tiny(family), files.mixed(video_pruning_rate=rate)
    async with here(model.encoder, model.engine) as client:
        answer = await client.chat(request).result()
    assert differences(answer, model.oracle.answer(request)) == []
    other = model.oracle.answer(files.mixed(video_pruning_rate=0.5 - rate))
    assert {"prompt", "logprobs"} <= set(differences(answer, other))


@pytest.mark.parametrize("family", FAMILIES)
async def test_text_alone_matches_transformers(tiny, family):
    model, request = tiny(family), ask("What is in this?")
    async with here(model.encoder, model.engine) as client:
        answer = await client.chat(request).result()
    assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.parametrize(
    ("fps", "seconds", "offsets"),
    [
        (1, 2.0, [0, 4]),
        (2, 1.0, [0, 2, 4, 6]),
        (4, 0.5, list(range(8))),
        (3, 2 / 3, [0, 1, 2, 4, 5, 6]),
    ],
)
async def test_fractional_seconds_per_step_survive(tiny, files, fps, seconds, offsets):
    model = tiny("qwen2_5_vl")
    request = ask(video(files.clip(count=48, rate=12)), mm_processor_kwargs={"fps": fps})
    async with here(model.encoder, model.engine) as client:
        answer = await client.chat(request).result()
    [item] = answer.handoff.items
    assert item.seconds_per_step == pytest.approx(seconds, abs=1e-7)
    assert [group.time_offset for group in item.groups] == offsets
    assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_each_side_loads_only_its_half(tiny, family):
    model = tiny(family)
    whole = {name for name, _ in model.oracle.model.named_parameters()}
    vision = {name for name, _ in model.encoder._model.named_parameters()}
    assert vision == {name for name in whole if ".visual." in name}
    language = model.engine._language._model
    assert {name for name, _ in language.named_parameters()} == whole - vision


async def test_reuse_is_off_where_state_cannot_be_cut_back(tiny, files):
    model = tiny("qwen3_5")
    async with here(model.encoder, model.new_engine(prefix_cache_bytes=1 << 30)) as client:
        answers = [await client.chat(files.mixed()).result() for _ in range(2)]
        info = await client.prefill_info()
    assert not info.prefix_reuse
    assert info.info.model.deepstack_levels == 0
    assert [answer.usage.cached_tokens for answer in answers] == [0, 0]


@pytest.mark.parametrize("family", FAMILIES)
async def test_either_end_token_ends_an_answer_with_or_without_a_generation_config(tiny, family):
    model = tiny(family)
    assert (model.folder / "generation_config.json").exists() == (family != "qwen3_5")
    async with here(model.encoder, model.engine) as client:
        for token in map(model.engine.tokenizer.token_to_id, ("<|im_end|>", "<|endoftext|>")):
            answer = await client.chat(ask("What is", logit_bias={token: 100})).result()
            assert (answer.token_ids, answer.finish_reason) == ((token,), "stop")


async def test_bfloat16_works_and_keeps_positions_past_256_exact(qwen, files):
    request = ask("x " * 200, image(files.picture()), video(files.clip()), max_tokens=1)
    halves = qwen.new_encoder(dtype="bfloat16"), qwen.new_engine(dtype="bfloat16")
    async with here(*halves) as client:
        answer = await client.chat(request).result()
    expected = type(qwen.oracle)(qwen.folder, torch.bfloat16).answer(request)
    assert answer.handoff.items[0].rows.dtype == "bfloat16"
    assert answer.handoff.mrope.positions.array().max() > 256
    assert set(differences(answer, expected)) <= {"logprobs"}
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=0.1)  # 8 bits of mantissa


def resaved(qwen, folder, change):
    shutil.copytree(qwen.folder, folder, dirs_exist_ok=True)
    weights = read_weights(folder)
    change(weights)
    write_weights(folder, weights, num_shards=2)
    return folder


def test_missing_weights_are_refused_rather_than_filled_at_random(qwen, tmp_path):
    resaved(qwen, tmp_path, lambda weights: weights.pop("model.language_model.norm.weight"))
    with refused("model.unloadable", "norm.weight"):
        qwen.new_engine(folder=tmp_path)


def test_identity_comes_from_content_and_not_from_a_name(qwen, tmp_path):
    resaved(qwen, tmp_path, lambda weights: None)
    assert qwen.new_encoder(folder=tmp_path, name="other").model == qwen.engine.model


async def test_new_vision_weights_under_the_old_name_miss_and_are_refused(qwen, files, tmp_path):
    resaved(qwen, tmp_path, lambda weights: weights["model.visual.merger.norm.bias"].add_(1))
    request, retrained = ask(image(files.picture())), qwen.new_encoder(folder=tmp_path)
    async with here(qwen.encoder) as client:
        old = (await client.encode(request)).handoff
    async with here(retrained, qwen.new_engine(folder=tmp_path)) as client:
        new = (await client.chat(request).result()).handoff
        with refused("model.mismatch", "vision_digest", old.model.vision_digest):
            await client.generate(old).result()
    assert new.items[0].content_key != old.items[0].content_key

    declared = {"compatible_digest": (new.model.vision_digest,)}
    async with here(retrained, qwen.engine, prefill=declared) as client:
        assert (await client.chat(request).result()).usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("setting", "phrase"), [({"device": "cuda:99"}, "cuda:99"), ({"dtype": "int4"}, "int4")]
)
def test_a_wrong_device_or_dtype_is_named(qwen, setting, phrase):
    with refused("setting.invalid", phrase):
        qwen.new_encoder(**setting)
