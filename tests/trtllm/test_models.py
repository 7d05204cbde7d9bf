"""Each model type that the engine splits, fed by the built-in encoder. Others are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from mmhandoff.adapters import trtllm
from mmhandoff.adapters.models import checkpoint
from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.adapters.trtllm import inputs, models
from mmhandoff.adapters.trtllm.models import NO_TOWER, SPLITS
from mmhandoff.client import Frames
from mmhandoff.core import Limits
from mmhandoff.core.shapes import FEATURES, with_features
from tests.support import tiny_models
from tests.support.chats import ask, image, noise, video
from tests.support.layouts import edit
from tests.support.oracle import TOLERANCE, differences
from tests.support.refusals import refused
from tests.support.services import ROOT, here
from tests.trtllm import prompts
from tests.trtllm.prompts import TRANSCEIVER, both_flavours, every_flavour, greedy, logprobs
from tests.trtllm.stand_in import zoo

REUSE = {"kv_cache_config": {"mamba_state_config": {"periodic_snapshot_interval": 1}}}
CHUNK_TOKENS = 7


@pytest.fixture
def built(tiny):
    def build(model_type):
        # The engine runs the dtype that was saved, and the oracle's tolerance is for float32.
        in_float32 = {"dtype": "float32"} if model_type in tiny_models.FAMILIES else {}
        model = tiny(model_type, **in_float32)
        model.settings = {"folder": model.folder}
        return model

    return build


def pictures(files, seed=0):
    first, second = files.picture(seed, 192, 96), files.picture(seed + 1, 32, 96)
    return ask("Compare:", image(first), " and ", image(second), "them", max_tokens=2)


def clips(files, **fields):
    """transformers stacks videos, so these have as many frames."""
    first, second = (files.clip(*each, count=8, rate=4) for each in [(0, 96, 64), (1, 64, 64)])
    return ask("Compare:", video(first), " and ", video(second), "them", max_tokens=2, **fields)


async def inline(model, request):
    async with here(model.encoder) as client, await client.encode(request) as handoff:
        return await client.fetch(handoff)


def test_the_adapter_the_stand_in_and_the_manual_list_the_same_types():
    page = (ROOT / "docs/tensorrt-llm.md").read_text()
    served = page.partition("## Models\n")[2].partition("###")[0]
    rows = [line.split("|")[1:4] for line in served.splitlines() if line.startswith("| `")]
    listed = {
        name.strip(" `"): encoder.strip() == "Either"
        for names, _, encoder in rows
        for name in names.split(",")
    }
    assert listed == {name: not split.cannot_encode for name, split in SPLITS.items()}
    assert zoo.KINDS.keys() == SPLITS.keys() <= FAMILIES.keys()


@both_flavours
@pytest.mark.parametrize("model_type", SPLITS)
async def test_a_split_type_matches_transformers_in_chunks_and_after_a_hit(
    trt, built, files, model_type, monkeypatch
):
    model = built(model_type)
    chunked = {"enable_chunked_prefill": True, "max_num_tokens": CHUNK_TOKENS}
    engine = trt.prefill_back_end(model.settings, **chunked, **REUSE)
    assert engine.prefix_reuse and engine._llm.has_tower == (model_type == "llava_next")
    async with here(model.encoder, engine) as client:

        async def wrong_in(request):
            answer = await client.chat(request).result()
            return answer, differences(answer, model.oracle.answer(request))

        first, wrong = await wrong_in(pictures(files))
        cuts = [start for start, _ in engine._llm.requests[-1].chunks]
        run = first.handoff.items[0].runs[0]
        assert wrong == [] and any(run.offset < cut < run.stop for cut in cuts)

        # The same first image, and then another second image with the same token ids.
        changed = pictures(files)
        changed["messages"][0]["content"][3] = image(files.picture(5, 32, 96))
        second, wrong = await wrong_in(changed)
        assert wrong == [] and second.handoff.token_ids == first.handoff.token_ids
        assert second.usage.cached_tokens == second.handoff.items[1].runs[0].offset

        others = [ask("What is in this?", max_tokens=2)]
        others += [clips(files)] * ("video" in FAMILIES[model_type].modalities)
        for request in others:
            assert (await wrong_in(request))[1] == []

        # The negative control: with hashes that ignore the rows, the second hit is a wrong one.
        monkeypatch.setattr(inputs, "hash_words", lambda _: [[0] * 8] * 2)
        await client.chat(pictures(files)).result()
        assert "logprobs" in (await wrong_in(changed))[1]


@every_flavour
@pytest.mark.parametrize("model_type", ["llava_next", "qwen2_5_vl"])
async def test_the_functions_prefill_and_decode_apart(trt, built, files, model_type):
    model = built(model_type)
    cache = {"kv_cache_config": {"tokens_per_block": 4}}
    llm, decoder = (trt.llm(model.folder, **TRANSCEIVER, **cache) for _ in range(2))
    for request in (pictures(files), pictures(files, seed=2), ask("What", max_tokens=2)):
        handoff, wanted = await inline(model, request), model.oracle.answer(request)
        first = trtllm.generate_async(llm, handoff, greedy(2), context_only=True).result()
        rest = trtllm.decode_async(decoder, handoff, trtllm.decode_state(first), greedy(2)).result()
        assert rest.outputs[0].token_ids == wanted.token_ids
        assert logprobs(first) + logprobs(rest) == pytest.approx(wanted.logprobs, abs=TOLERANCE)


@both_flavours
@pytest.mark.parametrize("model_type", ["cosmos3_omni", "qwen2_5_vl", "qwen3_5_moe"])
async def test_the_engines_encoder_gives_the_built_in_layout(trt, built, files, model_type):
    model = built(model_type)
    uneven = Frames(noise(0, 6, 64, 64), times=[0, 0.1, 0.2, 0.3, 7.5, 7.6], duration=8)
    lone = Frames(noise(1, 1, 64, 64), times=[0.5], duration=1)
    framed = ask(*({"type": "video", "video": each} for each in (uneven, lone)))
    engine = trt.prefill_back_end(model.settings)

    def layout(handoff):
        return handoff.token_ids, handoff.mrope, [replace(i, rows=None) for i in handoff.items]

    async with here(trt.encoder_back_end(model.settings), engine) as client:
        for request in (files.mixed(max_tokens=2), files.mixed(video_pruning_rate=0.5)):
            answer = await client.chat(request).result()
            assert differences(answer, model.oracle.answer(request)) == []
        for request in (files.mixed(), framed):
            async with await client.encode(request) as handoff:
                assert layout(handoff) == layout(await inline(model, request))


async def test_a_bound_on_each_frame_is_counted_for_every_frame(trt, built, files):
    settings = built("qwen2_5_vl").settings | {"limits": Limits(max_video_pixels=10**6)}
    large = {"size": {"shortest_edge": 250_000, "longest_edge": 250_000}}
    async with here(trt.encoder_back_end(settings)) as client:
        with refused("limit.video_pixels", "2000000"):
            await client.encode(clips(files, mm_processor_kwargs=large))


def test_encode_gives_qwen2_5_the_times_that_the_engine_drops(trt, built):
    model, clip = built("qwen2_5_vl"), prompts.clip(indices=[0, 100, 200, 300])
    clip.metadata["total_num_frames"] = 303
    given = prompts.prompt(model, video=[clip])
    processed = model.oracle.processor(
        text=given["prompt"],
        videos=[np.stack(clip.frames)],
        video_metadata=[VideoMetadata(**clip.metadata)],
        do_sample_frames=False,
        return_tensors="pt",
    )
    wanted = model.oracle.generate(processed, {"max_tokens": 4})
    alone = trt.llm(model.folder).generate_async(given, greedy()).result()
    assert "logprobs" in prompts.differences(alone, wanted)

    encoder = trt.encoder(model.folder)
    output = trtllm.generate_async(trt.llm(model.folder), trtllm.encode(encoder, given), greedy())
    assert prompts.differences(output.result(), wanted) == []
    del clip.metadata["total_num_frames"], clip.metadata["duration"]
    with refused("frames.length_missing"):
        trtllm.encode(encoder, given)


@pytest.mark.parametrize("model_type", ["cosmos3_edge", "llava_next"])
def test_the_engines_encoder_is_refused_where_its_rows_may_differ(trt, built, model_type):
    model = built(model_type)
    for call in (
        lambda: trt.encoder_back_end(model.settings),
        lambda: trtllm.encode(trt.encoder(model.folder), {}),
    ):
        with refused("model.unsupported", model_type, "use the built-in encoder"):
            call()


def test_every_other_type_is_refused_before_its_weights_are_read(trt, tmp_path):
    reasons = dict.fromkeys([*FAMILIES.keys() - SPLITS.keys(), "unlisted"], "no prefill apart")
    for model_type, reason in (reasons | {"nemotron_h_omni": "no layout"}).items():
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        with refused("model.unsupported", repr(model_type), reason):
            trt.prefill_back_end({"folder": tmp_path, "allowed_types": (model_type,)})
    (tmp_path / "config.json").write_text("[")
    with refused("model.unloadable"):
        trt.prefill_back_end({"folder": tmp_path})


def test_a_split_type_with_runs_that_cannot_be_cut_is_refused(trt, built, monkeypatch):
    settings = built("llava_next").settings
    both_ways = replace(FAMILIES["llava_next"], attends_both_ways=True)
    monkeypatch.setitem(FAMILIES, "llava_next", both_ways)
    with refused("model.unsupported", "both ways"):
        trt.prefill_back_end(settings)


def test_a_type_that_the_engines_transformers_lacks_is_refused(trt, built, monkeypatch, tmp_path):
    shutil.copytree(built("cosmos3_edge").folder, tmp_path, dirs_exist_ok=True)
    # With no model class, as when the engine registers only a config, and then with neither.
    # transformers replaces its own module as it loads, so each reader may hold another.
    for reader, mapping in ((checkpoint, "MODEL_MAPPING"), (models, "CONFIG_MAPPING")):
        monkeypatch.setattr(reader.transformers, mapping, {})
        with refused("model.unsupported", "has no model of type 'cosmos3_edge'"):
            trt.prefill_back_end({"folder": tmp_path})


@pytest.mark.parametrize(
    ("lack", "phrase"),
    [({"is_split": False}, "takes no rows"), ({"row_tokens": ("<pad>",)}, "at the pad id")],
)
def test_a_release_that_would_not_place_a_types_rows_is_refused(
    trt, built, monkeypatch, lack, phrase
):
    monkeypatch.setitem(zoo.KINDS, "llava_next", replace(zoo.KINDS["llava_next"], **lack))
    with refused("engine.unsupported", phrase):
        trt.prefill_back_end(built("llava_next").settings)


async def test_llava_next_is_refused_on_an_llm_without_its_tower(trt, built, files, monkeypatch):
    model = built("llava_next")
    handoff = await inline(model, pictures(files))
    monkeypatch.setenv(NO_TOWER, "1")
    llm = trt.llm(model.folder)
    with refused("setting.invalid", NO_TOWER):
        trtllm.generate_async(llm, handoff)
    assert llm.requests == []


async def test_audio_and_plain_pruning_are_refused_by_name(trt, built, files):
    model = built("llava_next")
    handoff, llm = await inline(model, pictures(files)), trt.llm(model.folder)
    with refused("item.modality_unsupported", "audio"):
        trtllm.generate_async(llm, edit(handoff, "items.1.modality", "audio"))
    with refused("retention.unsupported", "plain"):
        mask = np.packbits([1] * handoff.items[1].num_pads + [0], bitorder="little").tobytes()
        pruned = edit(handoff, "items.1.retention_mask", mask)
        pruned = edit(pruned, "items.1.gridless_rows", handoff.items[1].num_pads + 1)
        trtllm.generate_async(llm, with_features(pruned))
    assert llm.requests == []


async def test_the_service_offers_only_the_layout_features_that_it_honours(trt):
    async with here(trt.encoder_back_end(), trt.prefill_back_end()) as client:
        offered = set((await client.prefill_info()).info.features)
    assert offered & set(FEATURES) == {"gridless", "frame_labels"}


async def test_text_at_which_the_engine_wants_a_row_is_refused(trt, built, files):
    model = built("qwen2_5_vl")
    handoff, llm = await inline(model, pictures(files)), trt.llm(model.folder)
    stray = model.oracle.processor.tokenizer.convert_tokens_to_ids("<|vision_pad|>")
    with refused("engine.unsupported", f"token {stray}"):
        trtllm.generate_async(llm, replace(handoff, token_ids=(stray, *handoff.token_ids[1:])))
    assert llm.requests == []
    # A marker that the engine counts among an item's tokens is still text to it.
    llm.input_processor.get_mm_special_token_ids = lambda: torch.tensor([stray])
    assert models._row_token_ids(llm) == set(handoff.model.format.pad_ids.values())
