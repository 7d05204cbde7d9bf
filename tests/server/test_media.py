"""Media, times and options as the encoder service takes them."""

import io
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image
from transformers.video_utils import load_video

from mmhandoff.client import Frames
from mmhandoff.core import Grid, InvalidRequestError, LimitExceededError, Limits, NotAllowedError
from mmhandoff.rpc.channels import open_channel
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc
from tests.media import clips
from tests.support.chats import ask, image, noise, turn, video
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import here


@pytest.fixture
async def client(qwen):
    async with here(qwen.encoder, qwen.engine, {"inline_bytes": 1 << 20}) as client:
        yield client


def part(kind, source):
    return {"type": kind, kind: source}


def frames(count, **facts):
    return part("video", Frames(noise(0, count, 64, 64), **facts))


async def item_of(client, *parts, **fields):
    [item] = (await client.encode(ask(*parts, **fields))).handoff.items
    return item


def times(item):
    return [group.timestamp for group in item.groups]


async def test_frames_that_the_caller_sampled_equal_the_file(client, qwen, files):
    pixels, _ = load_video(str(files.clip()), backend="pyav")
    chosen = [0, 6, 12, 17, 23, 29]
    expected = qwen.oracle.answer(ask(video(files.clip())))
    for facts in ({"indices": chosen, "fps": 10}, {"times": np.array(chosen) / 10}):
        answer = await client.chat(ask(part("video", Frames(pixels[chosen], **facts)))).result()
        assert differences(answer, expected) == []


@pytest.mark.parametrize(
    ("given", "expected", "text"),
    [
        (frames(4, indices=[0, 30, 270, 300], fps=30), [0.5, 9.5], "<9.5 seconds>"),
        (frames(2, times=[0.15, 0.15]), [0.15], "<0.1 seconds>"),
        (frames(1, times=[2]), [2], "<2.0 seconds>"),
        (frames(3, times=[0, 1, 4]), [0.5, 4], "<4.0 seconds>"),
    ],
)
async def test_timestamps_come_from_the_frames_own_times(client, qwen, given, expected, text):
    handoff = (await client.encode(ask("Compare:", given))).handoff
    assert times(handoff.items[0]) == expected
    span = handoff.items[0].groups[-1].timestamp_tokens
    assert qwen.oracle.processor.decode(handoff.token_ids[span.offset : span.stop]).endswith(text)


@pytest.mark.parametrize("count", [1, 3])
async def test_an_odd_last_frame_repeats(client, count):
    pixels = noise(0, count, 64, 64)
    odd, even = [
        await item_of(client, part("video", Frames(each, times=[0] * len(each))))
        for each in (pixels, pixels[[*range(count), -1]])
    ]
    assert odd.grid.t == (count + 1) // 2
    assert odd.rows == even.rows


@pytest.mark.parametrize(
    ("facts", "rule", "phrase"),
    [
        ({}, "frames.times_missing", "never assumed"),
        ({"indices": [0, 1]}, "frames.times_missing", "fps"),
        ({"times": [0]}, "frames.invalid", "2 frames but 1 times"),
        ({"times": [1, 0]}, "frames.invalid", "decreasing"),
        ({"times": [0, np.nan]}, "frames.invalid", "not numbers"),
        ({"times": [1.7e9, 1.8e9]}, "frames.invalid", "from the first frame"),
        ({"indices": [0, 1], "fps": 0}, "frames.invalid", "fps 0"),
        ({"indices": [0, 9], "fps": 1, "total_frames": 9}, "frames.invalid", "total_frames"),
        ({"times": [0, 1], "indices": [0, 90], "fps": 30}, "frames.invalid", "one or the other"),
        ({"times": [0, 9], "duration": 5}, "frames.invalid", "lasts 5"),
    ],
)
async def test_sampled_frames_with_wrong_times_are_refused(client, facts, rule, phrase):
    with refused(rule, "messages[0].content[0]", phrase, kind=InvalidRequestError):
        await client.encode(ask(frames(2, **facts)))


async def test_qwen2_5_needs_the_sources_length_for_its_time_axis(tiny):
    async with here(tiny("qwen2_5_vl").encoder) as client:
        sampled = {"indices": [0, 30, 60, 90], "fps": 30}
        with refused("frames.length_missing"):
            await client.encode(ask(frames(4, **sampled)))
        for facts in (
            sampled | {"total_frames": 120},
            sampled | {"duration": 4},
            {"times": [0, 1, 2, 3], "duration": 4},
        ):
            assert (await item_of(client, frames(4, **facts))).seconds_per_step == 2


@pytest.mark.parametrize(
    ("given", "offsets"),
    [
        (frames(4, times=[0, 0.5, 1, 1.5], duration=600), [0, 2]),
        (frames(4, times=[0, 1, 598, 599], duration=600), [0, 1196]),
        (
            part("video", clips.encode("matroska", rate=2, slots=[0, 1, 2, 3, 124, 125])),
            [0, 2, 124],
        ),
    ],
)
async def test_qwen2_5_is_told_the_real_times_of_uneven_frames(tiny, files, given, offsets):
    model = tiny("qwen2_5_vl")  # two offsets a second
    async with here(model.encoder, model.engine) as client:
        answer = await client.chat(ask(given, video(files.clip(count=6, rate=2)))).result()
    uneven, even = answer.handoff.items
    assert [group.time_offset for group in uneven.groups] == offsets
    assert [group.time_offset for group in even.groups] == [0, 2, 4]
    assert (uneven.seconds_per_step, even.seconds_per_step) == (None, 1)


async def test_qwen2_5_keeps_to_max_frames_and_needs_a_rate_to_sample(tiny, files):
    async with here(tiny("qwen2_5_vl").encoder) as client:
        clip = video(files.clip())
        item = await item_of(client, clip, mm_processor_kwargs={"fps": 1, "max_frames": 1})
        assert item.grid.t == 1
        with refused("options.invalid", "fps or num_frames"):
            await item_of(client, clip, mm_processor_kwargs={"max_frames": 4})


async def test_timestamps_follow_a_gap_in_a_variable_rate_clip(client):
    data = clips.encode("matroska", rate=10, slots=[0, 1, 2, 3, 54, 55])
    item = await item_of(client, part("video", data), mm_processor_kwargs={"num_frames": 6})
    assert times(item) == pytest.approx([0.05, 0.25, 5.45])


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize(
    "options", [{}, {"fps": 0.01}, {"fps": 100}, {"num_frames": 1}, {"num_frames": 8}]
)
@pytest.mark.parametrize("count", [1, 3])
async def test_a_clip_with_fewer_frames_than_are_asked_for_works(tiny, family, options, count):
    async with here(tiny(family).encoder) as client:
        clip = part("video", clips.encode(count=count, rate=10))
        item = await item_of(client, clip, mm_processor_kwargs=options)
    assert 0 <= times(item)[-1] <= (count - 1) / 10


async def test_a_sideways_photo_gives_the_upright_pictures_rows_and_a_portrait_grid(client):
    upright, exif, files = (
        Image.fromarray(noise(0, 128, 64)),
        Image.Exif(),
        [io.BytesIO(), io.BytesIO()],
    )
    exif[0x0112] = 6
    upright.save(files[0], "PNG")
    upright.transpose(Image.Transpose.ROTATE_90).save(files[1], "PNG", exif=exif)
    clean, tagged = [await item_of(client, part("image", file.getvalue())) for file in files]
    assert tagged.grid == Grid(1, 8, 4)
    assert tagged.rows == clean.rows


async def test_a_clip_tagged_90_degrees_gives_a_portrait_grid(client):
    data = clips.encode(count=4, prepare=lambda stream: stream.set_display_rotation(90))
    assert (await item_of(client, part("video", data))).grid == Grid(2, 6, 4)


async def test_one_pixel_works_and_a_sliver_is_clearly_refused(client, files):
    assert (await item_of(client, image(files.picture(0, 1, 1)))).grid == Grid(1, 2, 2)
    assert (await item_of(client, image(files.picture(0, 3, 3)))).grid == Grid(1, 2, 2)
    with refused("media.unprocessable", "content[0] (image)", "3000x1", "aspect ratio"):
        await client.encode(ask(image(files.picture(0, 3000, 1))))


async def test_a_bad_file_is_named_and_fails_alone(client, files):
    with refused("media.undecodable", "messages[0].content[2] (video)"):
        await client.encode(ask("x", image(files.picture()), part("video", b"not a video")))
    with refused("media.undecodable", "content[0] (image)"):
        await client.encode(ask(part("image", b"")))
    assert (await client.encoder_info()).held_bytes == 0
    await client.chat(ask(image(files.picture()))).result()


async def test_media_that_the_template_would_drop_is_refused(client, files):
    with refused("request.media_unplaced", "role"):
        await client.encode(
            {"messages": [turn("system", image(files.picture())), turn("user", "x")]}
        )
    with refused("request.invalid", "role"):
        await client.encode({"messages": [turn("user<|im_end|>", "x")]})


async def test_the_content_key_covers_all_that_changes_the_rows_and_nothing_else(client, files):
    size = {"shortest_edge": 1024, "longest_edge": 16384}

    async def key(options, seed=0, text="x", **fields):
        parts = text, video(files.clip(seed))
        return (await item_of(client, *parts, mm_processor_kwargs=options, **fields)).content_key

    base = await key({"fps": 2, "size": size})
    assert base == await key({"size": dict(reversed(size.items())), "fps": 2.0}, text="other")
    others = [
        await key({"fps": 3, "size": size}),
        await key({"fps": 2, "size": size | {"longest_edge": 8192}}),
        await key({"fps": 2, "size": size}, seed=1),
        await key({"fps": 2, "size": size}, video_pruning_rate=0.5),
        await key({"fps": 2, "size": size}, cache_salt="tenant"),
        (await item_of(client, frames(2, times=[0, 1]))).content_key,
        (await item_of(client, frames(2, times=[0, 2]))).content_key,
    ]
    assert len({base, *others}) == 8


@pytest.mark.parametrize(
    ("options", "rule", "phrase"),
    [
        ({"num_frame": 4}, "options.unsupported", "did you mean 'num_frames'"),
        ({"do_image_splitting": False}, "options.unsupported", "do_image_splitting"),
        ({"merge_size": 1}, "options.unsupported", "merge_size"),
        ({"total_pixels": 4096}, "options.unsupported", "total_pixels"),
        ({"images_kwargs": {"fps": 1}}, "options.unsupported", "fps"),
        ({"fps": "2"}, "options.invalid", "fps"),
        ({"fps": 1, "do_sample_frames": False}, "options.invalid", "no effect"),
        ({"fps": 0}, "options.invalid", "fps"),
        ({"size": {"height": 64, "width": 64}}, "options.invalid", "longest_edge"),
        ({"fps": 1, "num_frames": 4}, "options.invalid", "mutually exclusive"),
    ],
)
async def test_an_option_that_would_be_ignored_is_refused_by_name(
    client, files, options, rule, phrase
):
    with refused(rule, phrase, kind=InvalidRequestError):
        await client.encode(ask(video(files.clip()), mm_processor_kwargs=options))


@pytest.mark.parametrize(
    ("options", "grids"),
    [
        ({}, [(1, 8, 8), (3, 4, 6)]),
        ({"max_pixels": 4096}, [(1, 4, 4), (3, 4, 6)]),
        ({"videos_kwargs": {"size": {"longest_edge": 6144}}}, [(1, 8, 8), (3, 2, 2)]),
        ({"max_frames": 2}, [(1, 8, 8), (1, 4, 6)]),
        ({"do_sample_frames": False}, [(1, 8, 8), (15, 4, 6)]),
    ],
)
async def test_options_reach_the_modality_that_takes_them(client, files, options, grids):
    parts = image(files.picture(0, 128, 128)), video(files.clip())
    handoff = (await client.encode(ask(*parts, mm_processor_kwargs=options))).handoff
    assert [item.grid for item in handoff.items] == [Grid(*grid) for grid in grids]


@pytest.mark.parametrize(
    ("limits", "options", "rule"),
    [
        ({"max_items": 3}, {}, "limit.items"),
        ({"max_media_bytes": 1000}, {}, "limit.media_bytes"),
        ({"max_frames": 5}, {}, "limit.frames"),
        ({}, {"num_frames": 10**11}, "limit.frames"),
        ({"max_image_pixels": 10_000}, {}, "limit.image_pixels"),
        ({}, {"size": {"shortest_edge": 10**11, "longest_edge": 10**12}}, "limit.video_pixels"),
        ({"max_prompt_tokens": 100}, {}, "limit.prompt_tokens"),
        ({"max_runs": 6}, {}, "limit.runs"),
    ],
)
async def test_each_limit_is_enforced_by_name(qwen, files, limits, options, rule):
    limits = Limits(**limits)
    async with here(qwen.new_encoder(limits=limits), encoder={"limits": limits}) as client:
        with refused(rule, kind=LimitExceededError):
            await client.encode(files.mixed(mm_processor_kwargs=options))


async def test_a_prompt_past_the_context_is_refused_and_an_answer_ends_at_it(qwen):
    engine = qwen.new_engine()
    engine.context_tokens = len(qwen.oracle.answer(ask("x")).prompt) + 2
    async with here(qwen.encoder, engine) as client:
        answer = await client.chat(ask("x", max_tokens=99)).result()
        with refused("limit.prompt_tokens", "context"):
            await client.generate(
                replace(answer.handoff, token_ids=[5] * engine.context_tokens)
            ).result()
    assert (len(answer.token_ids), answer.finish_reason) == (2, "length")


async def test_a_url_is_fetched_only_from_an_allowed_host(qwen, files):
    app = web.Application()
    app.router.add_static("/", files.folder)
    path = files.picture()
    async with TestServer(app, host="127.0.0.1") as server:
        request = ask(image(server.make_url(f"/{path.name}")))
        async with here(qwen.encoder) as client:
            with refused("media.host_not_allowed", "content[0]", kind=NotAllowedError):
                await client.encode(request)
        allowed = {"allow_media_host": (f"127.0.0.1:{server.port}",)}
        async with here(qwen.encoder, qwen.engine, allowed) as client:
            answer = await client.chat(request).result()
    assert differences(answer, qwen.oracle.answer(ask(image(path)))) == []


async def test_the_encoder_opens_no_path_and_holds_an_upload_to_its_announced_size(client, files):
    def chat(**file):
        return {"chat": {"messages": [{"role": "user", "parts": [{"image": file}]}]}}

    async with open_channel(client.addresses["encoder"]) as channel:
        for rule, phrase, messages in [
            ("media.bad_url", "http", [chat(url=files.picture().as_uri())]),
            ("media.bad_url", "http", [chat(url=str(files.picture()))]),
            ("request.invalid", "lacks 2", [chat(upload_bytes=5), {"data": b"abc"}]),
            ("request.invalid", "past the 2", [chat(upload_bytes=2), {"data": b"abc"}]),
            ("request.invalid", "begin", [{"data": b"abc"}]),
        ]:
            stream = [encoder_pb2.EncodeRequest(**message) for message in messages]
            with refused(rule, phrase), typed_errors("the encoder"):
                await encoder_pb2_grpc.EncoderServiceStub(channel).Encode(stream)
