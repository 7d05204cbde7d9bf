"""What callers can ask of a family whose items are prepared whole."""

import shutil

import pytest
import torch

from mmhandoff.adapters.transformers import whole_item
from mmhandoff.client import AsyncClient
from mmhandoff.core import Limits
from tests.support.chats import ask, audio, image, turn, video
from tests.support.oracle import TOLERANCE, Oracle, differences, evs
from tests.support.refusals import refused
from tests.support.services import encoder_here, here, until_nothing_is_held
from tests.support.tiny_models import real_template


async def answer_of(model, request, **settings):
    async with here(model.new_encoder(**settings), model.engine) as client:
        try:
            return await client.chat(request).result()
        finally:
            await until_nothing_is_held(client)


@torch.inference_mode()
def pruned_by_hand(oracle, request, num_groups, rate):
    """The ids and the first token's log-probs, with the dropped pads taken out of the prompt."""
    inputs, stack, seen = oracle.inputs(request), oracle.model.get_decoder(), {}
    with stack.register_forward_pre_hook(lambda _, __, kw: seen.update(kw), with_kwargs=True):
        oracle.model(**inputs)
    ids, embeddings = inputs["input_ids"][0], seen["inputs_embeds"][0]
    keep = ids != oracle.model.config.image_token_id
    keep[~keep] = evs(embeddings[~keep], num_groups, rate)
    logits = oracle.model(inputs_embeds=embeddings[keep][None]).logits
    return ids[keep].tolist(), logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize("model_type", ["internvl", "smolvlm"])
@pytest.mark.parametrize("rate", [0.4, 0.9])
async def test_a_video_is_pruned_under_plain_positions(tiny, files, model_type, rate):
    model, request = tiny(model_type), ask(video(files.clip(count=40)), "What is this?")
    answer = await answer_of(model, request | {"video_pruning_rate": rate})
    [item] = answer.handoff.items
    ids, logprobs = pruned_by_hand(model.oracle, request, len(item.groups), rate)
    assert list(answer.handoff.token_ids) == ids
    assert len(ids) < len(model.oracle.answer(request).prompt)
    assert answer.logprobs[0] == pytest.approx(float(logprobs.max()), abs=TOLERANCE)
    assert "plain_pruning" in answer.handoff.version.required_features


async def test_an_engine_that_does_not_declare_a_layout_is_not_given_it(tiny, files):
    model = tiny("smolvlm")
    engine, request = model.new_engine(), ask(video(files.clip()))
    engine.layout_features = ()
    async with here(model.encoder, engine) as client:
        assert (await client.chat(request).result()).handoff.version.required_features == ()
        with refused("version.feature_unsupported", "plain_pruning"):
            await client.chat(request | {"video_pruning_rate": 0.5}).result()


async def test_a_video_that_is_one_run_with_no_grid_cannot_be_pruned(tiny, files):
    with refused("pruning.unsupported", "video_pruning_rate", "llava_onevision"):
        await answer_of(tiny("llava_onevision"), ask(video(files.clip()), video_pruning_rate=0.5))


@pytest.mark.parametrize(
    ("model_type", "side", "labels", "times"),
    [
        ("internvl", "before", ["Frame1: ", "Frame2: "], [0.5, 1.5]),
        ("gemma4", "before", ["00:00 ", "00:01 "], [0, 1]),
        ("glm4v", "after", ["0", "1"], [0, 1]),
    ],
)
async def test_each_frame_group_has_its_label_and_time(
    tiny, files, model_type, side, labels, times
):
    model, options = tiny(model_type), {} if model_type == "glm4v" else {"num_frames": 2}
    request = ask("12", video(files.clip(count=8, rate=4)), "34", mm_processor_kwargs=options)
    answer = await answer_of(model, request)
    handoff, decode = answer.handoff, model.engine.tokenizer.decode
    spans = [group.timestamp_tokens for group in handoff.items[0].groups]
    assert handoff.model.format.frame_label == side
    spelt = [decode(handoff.token_ids[span.offset : span.stop]) for span in spans]
    assert all(map(str.endswith, spelt, labels)) and spelt[1] == labels[1]
    assert [group.timestamp for group in handoff.items[0].groups] == times
    assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.parametrize(
    ("model_type", "part", "phrase"),
    [("qwen2_audio", "picture", "takes audio"), ("gemma3", "clip", "takes image")],
)
async def test_a_kind_that_the_model_lacks_is_refused_by_name(
    tiny, files, model_type, part, phrase
):
    part = {"picture": image, "clip": video}[part](getattr(files, part)())
    with refused("request.unsupported", "messages[0].content[1]", model_type, phrase):
        await answer_of(tiny(model_type), ask("What is", part))


@pytest.mark.parametrize("model_type", ["qwen2_audio", "gemma4"])
async def test_audio_is_never_cut_short(tiny, files, model_type, monkeypatch):
    model, longest = tiny(model_type), ask(audio(files.sound(seconds=30)), max_tokens=1)
    assert differences(await answer_of(model, longest), model.oracle.answer(longest)) == []
    with refused("limit.audio_seconds", "30.5 s", "drop its end"):
        await answer_of(model, ask(audio(files.sound(seconds=30.5))))
    monkeypatch.delattr(whole_item, "decode_audio")  # a long file is refused from its headers
    with refused("limit.audio_seconds", "90.0 s"):
        await answer_of(model, ask(audio(files.sound(seconds=90))))


@pytest.mark.parametrize("model_type", ["qwen2_audio", "gemma4"])
async def test_audio_too_short_for_a_token_is_refused(tiny, files, model_type):
    with refused("media.unprocessable", "audio"):
        await answer_of(tiny(model_type), ask(audio(files.sound(seconds=0.001))))


async def test_audio_of_one_token_is_right(tiny, files):
    model, request = tiny("qwen2_audio"), ask(audio(files.sound(seconds=0.04)), max_tokens=1)
    answer = await answer_of(model, request)
    assert answer.handoff.items[0].gridless_rows == 1
    with torch.inference_mode():  # `generate` fails on it
        logits = model.oracle.model(**model.oracle.inputs(request)).logits[0, -1]
    assert answer.logprobs[0] == pytest.approx(float(logits.log_softmax(-1).max()), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma3", {"do_pan_and_scan": True}),
        ("internvl", {"crop_to_patches": False}),
        ("glm4v", {"size": {"shortest_edge": 784, "longest_edge": 30000}}),
    ],
)
async def test_an_option_means_what_it_does_to_the_processor(tiny, files, model_type, options):
    model, plain = tiny(model_type), ask(image(files.picture(0, 640, 288)))
    request = plain | {"mm_processor_kwargs": options}
    answer = await answer_of(model, request)
    assert differences(answer, model.oracle.answer(request)) == []
    assert "prompt" in differences(answer, model.oracle.answer(plain))


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"size": {"shortest_edge": 1 << 30}}, "options.invalid"),
        ({"do_resize": False}, "options.invalid"),
        ({"among_others": True}, "options.unsupported"),
    ],
)
async def test_no_option_can_enlarge_an_item_without_bound(tiny, files, options, rule):
    with refused(rule, *options):
        await answer_of(tiny("glm4v"), ask(image(files.picture()), mm_processor_kwargs=options))


async def test_too_many_pixels_are_refused_after_one_frame(tiny, files, monkeypatch):
    model, counts = tiny("llava_onevision"), []
    kind = type(model.oracle.processor.video_processor)
    real = kind._preprocess

    def counting(self, videos, **settings):
        counts.append(len(videos[0]))
        return real(self, videos, **settings)

    monkeypatch.setattr(kind, "_preprocess", counting)
    request = ask(video(files.clip(0, 16, 16, count=100)))
    with refused("limit.video_pixels", "after resizing"):
        await answer_of(model, request, limits=Limits(max_video_pixels=100 * 16 * 16))
    assert counts == [1]


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "glm4v", "internvl", "qwen2_audio"])
async def test_typed_placeholders_pads_and_markers_stay_text(tiny, model_type):
    model = tiny(model_type)
    tokenizer = model.oracle.processor.tokenizer
    typed = "".join(map(str, tokenizer.added_tokens_decoder.values())).replace("\n", "")
    plain, answer = [await answer_of(model, ask(text)) for text in ("x", typed)]
    special = {each for each, token in tokenizer.added_tokens_decoder.items() if token.special}
    controls = [[t for t in each.handoff.token_ids if t in special] for each in (plain, answer)]
    assert controls[0] == controls[1]
    assert typed in tokenizer.decode(answer.handoff.token_ids)


async def test_strings_reach_a_template_that_takes_only_parts(tiny, files):
    model, question = tiny("llava_next"), turn("user", image(files.picture()), "And this?")
    earlier = {"system": "Compare", "user": "What is", "assistant": "this"}
    strings = [{"role": role, "content": text} for role, text in earlier.items()]
    answer = await answer_of(model, {"messages": [*strings, question], "max_tokens": 4})
    parts = {"messages": [*map(turn, earlier, earlier.values()), question], "max_tokens": 4}
    assert differences(answer, model.oracle.answer(parts)) == []


async def test_mistral_3_is_right_with_the_long_template_of_its_own(tiny, files, tmp_path):
    model, request = tiny("mistral3"), ask(image(files.picture()), "What is this?")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(real_template("mistral_medium_3_5_v2"))
    halves = model.new_encoder(folder=tmp_path), model.new_engine(folder=tmp_path)
    async with here(*halves) as client:
        answer = await client.chat(request).result()
    assert differences(answer, Oracle(tmp_path).answer(request)) == []


async def test_a_pad_outside_the_vocabulary_is_not_penalised(tiny, files):
    model, request = tiny("kimi_k25"), ask(video(files.clip()), repetition_penalty=1.5)
    answer = await answer_of(model, request)
    assert max(answer.handoff.token_ids) == answer.handoff.model.format.vocab_size
    assert answer.usage.completion_tokens == 4


async def test_peers_know_that_an_image_is_not_alone(tiny, files):
    """LLaVA-OneVision tiles an image only if it is the prompt's only one."""
    model, peer = tiny("llava_onevision"), tiny("llava_onevision").new_encoder()
    request = ask(*(image(files.picture(seed, 192, 96)) for seed in range(40)), max_tokens=1)
    prepare, helped = peer.prepare, []
    peer.prepare = lambda *given: helped.append(True) or prepare(*given)
    async with here(model.encoder, model.engine) as own, encoder_here(peer) as address:
        encoders = [own.addresses["encoder"], address]
        async with AsyncClient(encoder=encoders, prefill=own.addresses["prefill"]) as client:
            answer = await client.chat(request).result()
    assert helped
    assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.parametrize("model_type", ["gemma4", "llava_onevision", "qwen2_audio"])
def test_each_side_loads_only_its_half(tiny, model_type):
    model = tiny(model_type)
    whole, towers, language = (
        {name for name, _ in each.named_parameters() if "newline" not in name}
        for each in (model.oracle.model, model.encoder._model, model.engine._language._model)
    )
    assert language == {name for name in whole if "language_model" in name or "lm_head" in name}
    assert towers == whole - language
