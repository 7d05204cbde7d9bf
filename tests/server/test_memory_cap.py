"""Past a limit, the refusal comes before the memory is spent, as a kernel cap shows."""

import io
import resource
from dataclasses import replace

import psutil
from PIL import Image

from mmhandoff.client import AsyncClient
from mmhandoff.core import Grid, Span, to_proto
from mmhandoff.rpc.channels import open_channel
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc, prefill_pb2, prefill_pb2_grpc
from tests.support.chats import ask, image, video
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.services import service

HEADROOM = 400 << 20


def cap(service):
    limit = psutil.Process(service.process.pid).memory_info().data + HEADROOM
    resource.prlimit(service.process.pid, resource.RLIMIT_DATA, (limit, limit))


def part(**content):
    return [encoder_pb2.EncodeRequest(chat={"messages": [{"role": "user", "parts": [content]}]})]


async def test_nothing_past_a_limit_is_allocated(qwen, files):
    flags = qwen.folder, "--device=cpu"
    with (
        service("encoder", *flags, "--max-image-pixels=100000000", "--inline-bytes=0") as encoder,
        service("prefill", *flags) as prefill,
    ):
        async with (
            AsyncClient(encoder=encoder.address, prefill=prefill.address) as client,
            open_channel(encoder.address) as to_encoder,
            open_channel(prefill.address) as to_prefill,
        ):
            first = await client.chat(files.mixed()).result()
            cap(encoder)
            cap(prefill)

            Image.new("1", (12_000, 12_000)).save(bomb := io.BytesIO(), "PNG")
            enlarged = {"size": {"shortest_edge": 10**10, "longest_edge": 10**11}}
            picture, clip = image(files.picture()), video(files.clip())
            for rule, request in [
                ("limit.image_pixels", ask({"type": "image", "image": bomb.getvalue()})),
                ("limit.image_pixels", ask(picture, mm_processor_kwargs=enlarged)),
                ("limit.video_pixels", ask(clip, mm_processor_kwargs=enlarged)),
                ("limit.frames", ask(clip, mm_processor_kwargs={"num_frames": 10**9})),
                ("limit.items", ask(*[clip] * 10_000)),
                ("limit.prompt_tokens", ask("a " * 10_000_000)),
            ]:
                with refused(rule):
                    await client.encode(request)
            for rule, stream in [
                ("limit.media_bytes", part(video={"upload_bytes": 1 << 40})),
                ("limit.frames", part(frames={"count": 1 << 20, "height": 8, "width": 8})),
            ]:
                with refused(rule), typed_errors("the encoder"):
                    await encoder_pb2_grpc.EncoderServiceStub(to_encoder).Encode(stream)

            handoff = first.handoff
            for rule, broken in [
                ("rows.grid_mismatch", edit(handoff, "items.0.grid", Grid(3, 1 << 30, 1 << 30))),
                ("runs.out_of_bounds", edit(handoff, "items.1.runs", [Span(0, 1 << 31)])),
                ("limit.runs", edit(handoff, "items.1.runs", [Span(0, 1)] * 70_000)),
                ("limit.extension_bytes", replace(handoff, extensions={"x": b"\x90" * (2 << 20)})),
                ("limit.extension_depth", replace(handoff, extensions={"x": b"\x91" * 10**6})),
                (
                    "extension.malformed",
                    replace(handoff, extensions={"x": b"\xdd\x7f\xff\xff\xff"}),
                ),
            ]:
                with refused(rule):
                    await client.generate(broken).result()
            long = prefill_pb2.CheckRequest(handoff=to_proto(handoff))
            long.handoff.token_ids.extend([300] * 12_000_000)
            with refused("limit.prompt_tokens"), typed_errors("prefill"):
                await prefill_pb2_grpc.PrefillServiceStub(to_prefill).Check(long)

            assert (await client.chat(files.mixed()).result()).token_ids == first.token_ids
