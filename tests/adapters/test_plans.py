"""Plans and pieces, against the unmodified processor and tower on the whole item."""

import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata

from mmhandoff.adapters.interface import Backend, Media, SampledVideo
from mmhandoff.adapters.transformers import planner
from mmhandoff.adapters.transformers.encoder import TransformersEncoder
from mmhandoff.core import Limits
from mmhandoff.core.errors import InternalError
from mmhandoff.media import MispredictedError
from tests.media import clips
from tests.support import tiny_models
from tests.support.chats import noise
from tests.support.oracle import Oracle
from tests.support.refusals import refused

FAMILIES = (*tiny_models.FAMILIES, "smolvlm")
PROCESSORS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")  # the other Qwens share the last
FILTERS = [{"resample": number} for number in range(4)]


def build_smolvlm(folder):
    """Its tiles have 256 patches, so that four make a piece."""
    backend = tiny_models.small_vocabulary()
    names = ["image", "video", "fake_token_around_image", "global-img", "end_of_utterance"]
    backend.add_special_tokens([f"<{name}>" for name in names])
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, eos_token="<end_of_utterance>")
    sizes = {"size": {"longest_edge": 768}, "max_image_size": {"longest_edge": 256}}
    hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(**sizes),
        tokenizer,
        hf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=64),
        image_seq_len=16,
        chat_template=hf.models.smolvlm.processing_smolvlm.DEFAULT_CHAT_TEMPLATE,
    ).save_pretrained(folder)
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    small["num_attention_heads"] = 2
    config = hf.SmolVLMConfig(
        text_config=small | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=small | {"image_size": 256, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        scale_factor=4,
    )
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def new_encoder(folder, dtype="auto", **limits):
    return TransformersEncoder(
        Backend(name="tiny", folder=folder, limits=Limits(**limits), device="cpu", dtype=dtype)
    )


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    @cache
    def of(family):
        if family != "smolvlm":
            return tiny(family).encoder, tiny(family).oracle
        folder = build_smolvlm(tmp_path_factory.mktemp(family))
        return new_encoder(folder), Oracle(folder)

    return of


def picture(height, width):
    Image.fromarray(noise(0, height, width)).save(file := io.BytesIO(), "BMP")
    return Media("image", file.getvalue())


def frames(count, height, width):
    indices = tuple(range(0, 7 * count, 7))
    clip = SampledVideo(
        frames=noise(1, count, height, width),
        times=tuple(index / 10 for index in indices),
        indices=indices,
        fps=10.0,
        total_frames=7 * count,
        duration=0.7 * count,
    )
    return Media("video", clip)


def planned(encoder, media, options=(), exact=False):
    own = encoder.options_for(dict(options), [media.modality])[media.modality]
    planning = encoder.plan(media, own, exact)
    try:
        while True:
            next(planning)
    except StopIteration as end:
        return end.value


def pieces_of(plan):
    return [piece for piece in plan.pieces if piece]


def whole(processor, media, options):
    content = media.content
    if media.modality == "image":
        given = {"images": [Image.open(io.BytesIO(content))]}
    elif isinstance(content, SampledVideo):
        facts = VideoMetadata(
            content.total_frames,
            content.fps,
            duration=content.duration,
            frames_indices=list(content.indices),
        )
        pixels = content.frames
        if len(pixels) == 1 and hasattr(processor.video_processor, "temporal_patch_size"):
            pixels = pixels.repeat(2, axis=0)
        given = {"videos": [pixels], "video_metadata": [facts], "do_sample_frames": False}
        given["input_data_format"] = "channels_last"
    else:
        pixels = clips.plain_decode(content)
        facts = VideoMetadata(len(pixels), 30.0, duration=len(pixels) / 30)
        given = {"videos": [pixels], "video_metadata": [facts], "do_sample_frames": True}
    text = getattr(processor, f"{media.modality}_token")
    return processor(
        text=text, return_tensors="pt", return_text_replacement_offsets=True, **given, **options
    )


def assert_as_whole(encoder, processor, media, options):
    plan, expected = planned(encoder, media, options), whole(processor, media, options)
    pieces, grid = pieces_of(plan), plan.expansion.grid
    pixels = expected.get("pixel_values_videos", expected.get("pixel_values"))
    if (shape := expected.get(f"{media.modality}_grid_thw")) is None:
        pixels, shape = pixels[0], torch.tensor([[pixels.shape[1], 16, 16]])
    assert [[grid.t, grid.h, grid.w]] == shape.tolist()
    assert plan.expansion.text == expected["text_replacement_offsets"][0][0]["replacement"]
    if "second_per_grid_ts" in expected:
        assert [plan.expansion.seconds_per_step] == expected["second_per_grid_ts"].tolist()
    assert torch.equal(torch.cat([piece.pixels for piece in pieces]), pixels)
    assert len(pieces) == plan.num_pieces
    assert sum(piece.grid.t for piece in pieces) == grid.t
    assert max(piece.pixels.untyped_storage().nbytes() for piece in pieces) == plan.piece_bytes
    for piece in pieces:
        assert len(piece.pixels) * grid.t == len(pixels) * piece.grid.t
        assert piece.grid.t == 1 or piece.grid.t * grid.h * grid.w <= 1024


def area(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (3, 500), (333, 77), (64, 96), (48, 80)])
def test_a_qwen_image_is_what_the_processor_makes(models, size):
    encoder, oracle = models("qwen3_vl")
    for options in [{}, area(1024, 5000), area(40_000, 90_000), *FILTERS]:
        assert_as_whole(encoder, oracle.processor, picture(*size), options)


@pytest.mark.parametrize("family", PROCESSORS)
@pytest.mark.parametrize(
    "shape", [(1, 70, 50), (2, 3, 3), (3, 5, 600), (4, 64, 96), (7, 333, 250), (9, 250, 250)]
)
def test_a_qwen_video_is_what_the_processor_makes(models, family, shape):
    encoder, oracle = models(family)
    capped = {"cap_pixels_per_frame": True}
    for options in [
        {},
        area(1024, 60_000),
        area(100_000, 200_000),
        capped | area(1024, 60_000),
        capped | {"max_video_tokens": 20},
        {"max_video_tokens": 20},
        *FILTERS[:3],
    ]:
        assert_as_whole(encoder, oracle.processor, frames(*shape), options)


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_the_sides_of_the_size_can_be_given_by_their_other_names(models):
    encoder, oracle = models("qwen2_vl")
    for media in picture(200, 300), frames(3, 200, 300):
        for options in {"max_pixels": 9000}, {"min_pixels": 90_000}:
            assert_as_whole(encoder, oracle.processor, media, area(1024, 1 << 24) | options)


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_a_size_saved_with_the_tokenizer_counts_as_it_does_for_the_processor(tiny, tmp_path):
    folder = tiny_models.build(tmp_path, "qwen2_vl")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, max_pixels=9000)
    tokenizer.save_pretrained(folder)
    encoder, media = new_encoder(folder), picture(200, 300)
    assert_as_whole(encoder, hf.AutoProcessor.from_pretrained(folder), media, {})
    assert planned(encoder, media).expansion.grid.w == 6


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (333, 77), (256, 256), (257, 600)])
def test_a_tiled_image_is_what_the_processor_makes(models, size):
    encoder, oracle = models("smolvlm")
    for options in [
        {},
        {"size": {"longest_edge": 200}},
        {"size": {"longest_edge": 513}},
        {"do_image_splitting": False},
        {"do_resize": False},
        {"do_resize": False, "do_image_splitting": False},
        *FILTERS,
    ]:
        assert_as_whole(encoder, oracle.processor, picture(*size), options)


@pytest.mark.parametrize("shape", [(1, 3, 3), (4, 2, 900), (5, 333, 77)])
def test_a_video_of_tiles_is_what_the_processor_makes(models, shape):
    encoder, oracle = models("smolvlm")
    for options in [{}, {"size": {"longest_edge": 100}}, *FILTERS]:
        assert_as_whole(encoder, oracle.processor, frames(*shape), options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_is_sampled_and_processed_as_the_processor_would(models, family):
    encoder, oracle = models(family)
    for fps in 3.5, 30:
        assert_as_whole(encoder, oracle.processor, Media("video", clips.ordinary()), {"fps": fps})


@pytest.mark.parametrize(
    ("family", "rule"), [("qwen3_vl", "media.unprocessable"), ("smolvlm", "options.invalid")]
)
def test_without_resizing_only_sizes_that_the_tower_takes_are_planned(models, family, rule):
    encoder, oracle = models(family)
    options = {"do_resize": False}
    for media in picture(256, 256), frames(3, 256, 256):
        assert_as_whole(encoder, oracle.processor, media, options)
    with refused(rule, "256x240"):
        planned(encoder, frames(3, 240, 256), options)


def test_the_pixel_limits_apply_after_resizing_and_from_the_plan(qwen):
    encoder = new_encoder(qwen.folder, max_video_pixels=30_000, max_image_pixels=10_000)
    clip, every = Media("video", clips.ordinary()), {"num_frames": 20}
    assert planned(encoder, clip, every | area(1024, 30_000)).expansion.grid.t == 10
    with refused("limit.video_pixels", "after resizing"):
        planned(encoder, clip, every)
    with refused("limit.image_pixels", "after resizing"):
        planned(encoder, picture(32, 32), area(20_000, 30_000))
    with refused("media.unprocessable", "3000x1", "aspect ratio"):
        planned(encoder, picture(1, 3000))


def test_a_tiled_image_counts_at_the_size_that_its_caller_asks_for(tmp_path):
    encoder = new_encoder(build_smolvlm(tmp_path), max_image_pixels=768 * 384)
    assert planned(encoder, picture(100, 200)).expansion.grid.t == 7  # tiles, with more pixels
    with refused("limit.image_pixels", "after resizing"):
        one_tile = {"size": {"longest_edge": 4096}, "do_image_splitting": False}
        planned(encoder, picture(100, 200), one_tile)


def test_an_image_is_decoded_for_its_plan_only_once_its_header_has_proved_wrong(qwen, monkeypatch):
    media = picture(64, 96)
    monkeypatch.setattr(planner, "image_size", lambda *_: (96, 64))
    with pytest.raises(MispredictedError):
        pieces_of(planned(qwen.encoder, media))
    assert next(qwen.encoder.plan(media, {}, True)) > 64 * 96 * 3
    plan = planned(qwen.encoder, media, exact=True)
    assert [piece.grid for piece in pieces_of(plan)] == [plan.expansion.grid]
    assert plan.expansion == qwen.encoder.prepare(media, {})[0]
    assert (plan.expansion.grid.h, plan.expansion.grid.w) == (4, 6)


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_piece_is_freed_as_soon_as_its_taker_drops_it(models, family):
    for media in picture(300, 300), frames(20, 256, 256):
        pieces = filter(None, planned(models(family)[0], media).pieces)
        pixels = weakref.ref(next(pieces).pixels)
        assert pixels() is None


def rows_of(encoder, pieces):
    merge = encoder.model.format.spatial_merge_size
    shapes = [(p.grid.t * p.grid.cells_per_step(merge), encoder.model.row_width) for p in pieces]
    into = [np.full(shape, np.nan, encoder.model.dtype) for shape in shapes]
    encoder.run_tower(pieces, into)
    return into


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_a_piece_has_the_towers_own_rows_alone_and_in_a_mixed_batch(models, family):
    encoder, oracle = models(family)
    media = [picture(64, 96), frames(5, 96, 160), picture(200, 40)]
    pieces = [piece for each in media for piece in pieces_of(planned(encoder, each))]
    for piece, batched in zip(pieces, rows_of(encoder, pieces), strict=True):
        if family == "smolvlm":
            levels = oracle.model.get_image_features(piece.pixels[None]).pooler_output
        else:
            grid = torch.tensor([[piece.grid.t, piece.grid.h, piece.grid.w]])
            output = oracle.model.model.visual(piece.pixels, grid_thw=grid)
            levels = [output.pooler_output, *output.get("deepstack_features", ())]
        [alone] = rows_of(encoder, [piece])
        assert np.array_equal(alone, torch.cat(list(levels), dim=1))
        np.testing.assert_allclose(batched, alone, rtol=0, atol=1e-5 * np.abs(alone).max())


def test_bfloat16_rows_are_written_in_place_too(qwen):
    encoder = new_encoder(qwen.folder, "bfloat16")
    pieces = pieces_of(planned(encoder, picture(64, 96)))
    [half], [full] = rows_of(encoder, pieces), rows_of(qwen.encoder, pieces)
    assert np.abs(half.astype("float32") - full).mean() < 0.05 * np.abs(full).mean()


@pytest.mark.parametrize(
    ("shape", "dtype", "rule"),
    [
        ((7, 256), "float32", "rows.count_mismatch"),
        ((6, 320), "float32", "rows.width_mismatch"),
        ((6, 64), "float32", "rows.width_mismatch"),
        ((6, 256), "float16", "rows.dtype_mismatch"),
    ],
)
def test_rows_are_neither_broadcast_nor_cast_to_fit(qwen, shape, dtype, rule):
    pieces, into = pieces_of(planned(qwen.encoder, picture(64, 96))), np.zeros(shape, dtype)
    with refused(rule, kind=InternalError):
        qwen.encoder.run_tower(pieces, [into])
    assert not into.any()


def test_only_resizing_is_kept_to_one_core(qwen, monkeypatch):
    resizer, counts = qwen.encoder._processor.image_processor, {}
    patchify = resizer.patchify

    def counting(*args, **kwargs):
        counts["resizing"] = torch.get_num_threads()
        other = threading.Thread(target=lambda: counts.update(other=torch.get_num_threads()))
        other.start()
        other.join()
        return patchify(*args, **kwargs)

    def work():
        pieces_of(planned(qwen.encoder, picture(64, 96)))
        counts["afterwards"] = torch.get_num_threads()

    monkeypatch.setattr(resizer, "patchify", counting)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    finally:
        torch.set_num_threads(before)
    assert counts == {"resizing": 1, "other": 3, "afterwards": 3}
