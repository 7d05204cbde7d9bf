"""Media as other libraries write it: PIL images, lists of frames, and options on one part."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from mmhandoff.client import Frames
from mmhandoff.client.request import read_chat
from mmhandoff.core import Limits
from mmhandoff.media import decode_image
from tests.support.chats import ask, image, noise, video
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import here


def saved(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


PICTURE = Image.fromarray(noise(0, 24, 40))
JPEGS = [saved(Image.fromarray(noise(seed, 64, 96))) for seed in range(5)]
PIXELS = np.stack([np.array(Image.open(io.BytesIO(each))) for each in JPEGS])
DATA_URL = "data:video/jpeg;base64," + ",".join(base64.b64encode(x).decode() for x in JPEGS)


def listed(frames=JPEGS, **keys):
    return {"type": "video", "video": frames, **keys}


async def encoded(client, request):
    async with await client.encode(request) as handoff:
        return await client.fetch(handoff)


def grids(handoff):
    return [(item.grid.t, item.grid.h, item.grid.w) for item in handoff.items]


def content(handoff):
    return handoff.token_ids, handoff.mrope, [(item.groups, item.rows) for item in handoff.items]


@pytest.mark.parametrize(
    "file",
    [
        saved(PICTURE),
        saved(PICTURE, exif=turned(6)),
        saved(PICTURE.convert("CMYK"), exif=turned(8)),
        saved(PICTURE, "TIFF", exif=turned(6)),
        saved(PICTURE.convert("CMYK"), "TIFF", compression="jpeg"),
        saved(PICTURE, "PNG", transparency=PICTURE.getpixel((0, 0))),
        saved(PICTURE.convert("P"), "GIF", transparency=3),
        saved(Image.merge("RGBA", [*PICTURE.split(), PICTURE.split()[0]]), "PNG"),
        saved(Image.fromarray(noise(0, 8, 8)[..., 0].astype(np.uint16) * 257), "PNG"),
    ],
    ids=[
        "JPEG",
        "turned",
        "CMYK",
        "turned TIFF",
        "lossy",
        "colour key",
        "palette",
        "alpha",
        "16 bits",
    ],
)
def test_a_pil_image_is_read_as_its_file_is(file):
    [upload] = read_chat(ask({"type": "image", "image": Image.open(io.BytesIO(file))})).uploads
    assert np.array_equal(decode_image(upload, Limits()), decode_image(file, Limits()))


def test_a_pil_image_that_was_converted_keeps_its_opaque_pixels():
    drawn = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    drawn.putpalette([0, 0, 0, 0, 0, 0, 255, 255, 255])  # the first black is the transparent one
    converted = Image.open(io.BytesIO(saved(drawn, "PNG", transparency=0))).convert("RGB")
    [upload] = read_chat(ask({"type": "image", "image": converted})).uploads
    assert decode_image(upload, Limits())[0, :, 0].tolist() == [0, 0, 255]


def test_a_pil_image_that_cannot_be_loaded_is_named(files):
    with Image.open(files.picture()) as closed:
        pass
    with refused("media.unreadable", "closed"):
        read_chat(ask({"type": "image", "image": closed}))
    with refused("media.unreadable", "content[0]", "truncated"):
        read_chat(ask({"type": "image", "image": Image.open(io.BytesIO(JPEGS[0][:900]))}))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
async def test_every_form_of_a_list_of_frames_is_the_same_video(tiny, tmp_path, family):
    paths = [tmp_path / f"{number}.jpg" for number in range(len(JPEGS))]
    for path, data in zip(paths, JPEGS, strict=True):
        path.write_bytes(data)
    pixels = Frames(PIXELS, indices=range(5), fps=0.5, total_frames=5)
    async with here(tiny(family).encoder) as client:
        expected = await encoded(client, ask(listed(pixels)))
        for request in (
            ask(listed(fps=0.5)),
            ask(listed([path.as_uri() for path in paths], sample_fps=0.5)),
            ask(listed([Image.open(path) for path in paths]), mm_processor_kwargs={"fps": 0.5}),
            ask(video(DATA_URL), media_io_kwargs={"video": {"fps": 0.5}}),
            ask(video(DATA_URL), mm_processor_kwargs={"fps": [0.5], "do_sample_frames": False}),
            ask(listed(fps=0.5), mm_processor_kwargs={"fps": 8}),
        ):
            assert content(await encoded(client, request)) == content(expected)
        faster = await encoded(client, ask(listed(fps=1)))
        reordered = await encoded(client, ask(listed(JPEGS[::-1], fps=1)))
    assert [group.timestamp for group in expected.items[0].groups] == [1, 5, 8]
    assert [group.timestamp for group in faster.items[0].groups] == [0.5, 2.5, 4]
    assert reordered.items[0].rows != faster.items[0].rows


async def test_a_list_has_the_times_that_vllm_is_given(qwen):
    times = {"fps": 30, "frames_indices": [0, 30, 270, 300], "total_num_frames": 301}
    async with here(qwen.encoder) as client:
        handoff = await encoded(client, ask(listed(JPEGS[:4]), media_io_kwargs={"video": times}))
    assert [group.timestamp for group in handoff.items[0].groups] == [0.5, 9.5]


async def test_the_chats_rate_is_that_of_a_list_and_samples_a_file_beside_it(qwen, files):
    file = video(files.clip(count=60))
    async with here(qwen.encoder) as client:
        both = await encoded(client, ask(listed(), file, mm_processor_kwargs={"fps": 1}))
        each = await encoded(client, ask(listed(), file, mm_processor_kwargs={"fps": [4, 3]}))
    assert [item.groups[0].timestamp for item in both.items] == [0.5, 0.6]
    assert (grids(both)[1][0], grids(each)[1][0], each.items[0].groups[0].timestamp) == (
        3,
        9,
        1 / 8,
    )


async def test_the_chats_choice_of_frames_is_for_its_files_alone(qwen, files):
    chosen = listed(Frames(PIXELS, indices=range(5), fps=1))
    parts = listed(fps=1), chosen, video(files.clip(count=60)), video(files.clip()) | {"fps": 2}
    async with here(qwen.encoder) as client:
        for options in (
            {"num_frames": 8},
            {"fps": 4, "max_frames": 8},
            {"videos_kwargs": {"num_frames": 8}},
            {"fps": [9, 9, 1.4, 9]},
        ):
            handoff = await encoded(client, ask(*parts, mm_processor_kwargs=options))
            assert [steps for steps, _, _ in grids(handoff)] == [3, 3, 4, 3]


class Released:
    """A back end with only the methods of 0.1.0."""

    def __init__(self, encoder):
        for name in ("model", "context_tokens", "options_for", "prepare", "lay_out"):
            setattr(self, name, getattr(encoder, name))


async def test_any_back_end_takes_a_list_but_not_a_parts_options(qwen):
    async with here(qwen.encoder) as client:
        expected = await encoded(client, ask(listed(fps=2)))
    async with here(Released(qwen.encoder)) as client:
        assert content(await encoded(client, ask(listed(fps=2)))) == content(expected)
        with refused("version.feature_unsupported", "part_options"):
            await client.encode(ask(listed(fps=2, max_pixels=1024)))


@pytest.mark.parametrize("wrap", [lambda encoder: encoder, Released], ids=["planned", "whole"])
async def test_a_wrong_frame_is_named_and_fails_alone(qwen, wrap):
    limits = Limits(max_frames=8, max_video_pixels=6 * 64 * 96)
    async with here(wrap(qwen.new_encoder(limits=limits)), encoder={"limits": limits}) as client:
        for frames, fps, rule, phrase in (
            ([*JPEGS[:2], saved(PICTURE)], 1, "frames.invalid", "frame 2: it is 40x24"),
            ([JPEGS[0], b"words"], 1, "media.undecodable", "frame 1"),
            ([JPEGS[0], JPEGS[1][:900]], 1, "media.undecodable", "frame 1"),
            ([JPEGS[0], "http://127.0.0.1:1/a.jpg"], 1, "media.host_not_allowed", "video[1]"),
            (JPEGS, 0, "frames.invalid", "fps"),
            (JPEGS + JPEGS[:3], 1, "limit.video_pixels", "pixels"),
        ):
            with refused(rule, "messages[0].content[1]", phrase):
                await client.encode(ask("x", listed(frames, fps=fps)))
        with refused("limit.frames", "frames in the chat's lists: 10"):
            await client.encode(ask(listed(fps=1), listed(fps=2)))
        assert grids(await encoded(client, ask(listed(fps=1)))) == [(3, 4, 6)]
        info = await client.encoder_info()
    assert (info.held_bytes, info.pixel_bytes, info.upload_bytes) == (0, 0, 0)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
async def test_a_parts_options_are_for_that_item_alone(tiny, files, family):
    picture, clip = image(files.picture(0, 256, 128)), video(files.clip(0, 256, 128, count=60))
    request = ask(
        *(picture, picture | {"max_pixels": 128 * 64}, clip, clip | {"fps": 1}),
        clip | {"nframes": 4, "max_pixels": 128 * 64},  # for each frame, on either family
        clip | {"total_pixels": 6 * 64 * 32},  # over six groups
        clip | {"fps": 1, "min_pixels": 512 * 256},
        mm_processor_kwargs={"fps": 2},
    )
    async with here(tiny(family).encoder) as client:
        assert grids(await encoded(client, request)) == [
            *((1, 8, 16), (1, 4, 8), (6, 8, 16), (3, 8, 16)),
            *((2, 4, 8), (6, 2, 4), (3, 16, 32)),
        ]


async def test_a_parts_options_give_the_answer_that_the_same_ones_give_in_one_process(qwen, files):
    clip = video(files.clip(0, 256, 128, count=60))
    size = {"shortest_edge": 1024, "longest_edge": 6 * 128 * 64}
    expected = qwen.oracle.answer(ask(clip, mm_processor_kwargs={"fps": 1, "size": size}))
    async with here(qwen.encoder, qwen.engine) as client:
        for request in (
            ask(clip | {"fps": 1, "max_pixels": 128 * 64}),
            # As vLLM takes it: for the whole video.
            ask(clip, mm_processor_kwargs={"fps": 1, "max_pixels": 6 * 128 * 64}),
            ask(clip, mm_processor_kwargs={"videos_kwargs": {"fps": 1, "max_pixels": 49152}}),
        ):
            assert differences(await client.chat(request).result(), expected) == []
        unbounded = await client.chat(ask(clip | {"fps": 1})).result()
    assert "prompt" in differences(unbounded, expected)


async def test_the_chats_size_still_bounds_a_video_and_beside_an_image_is_the_images(qwen, files):
    picture, clip = image(files.picture(0, 256, 128)), video(files.clip(0, 256, 128, count=60))
    small = {"fps": 1, "max_pixels": 6 * 64 * 32}
    async with here(qwen.encoder) as client:
        bounded = await encoded(client, ask(clip | {"max_pixels": 9999}, mm_processor_kwargs=small))
        mixed = await encoded(client, ask(picture, clip, mm_processor_kwargs=small))
    assert (grids(bounded), grids(mixed)) == ([(3, 2, 4)], [(1, 4, 8), (3, 8, 16)])


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"fps": "2"}, "fps must be"),
        ({"nframes": 2, "num_frames": 2}, "give one of them"),
        ({"min_pixels": 9000, "max_pixels": 4096}, "is above max_pixels"),
        ({"max_pixels": 4096}, "no effect"),
    ],
)
async def test_a_wrong_option_names_its_part(qwen, files, keys, phrase):
    async with here(qwen.encoder) as client:
        with refused("options.invalid", "messages[0].content[1]", phrase):
            await client.encode(
                ask("x", video(files.clip()) | keys, mm_processor_kwargs={"do_resize": False})
            )
