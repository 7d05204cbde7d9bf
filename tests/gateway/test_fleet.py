"""`mmhandoff serve` in front of two encoders: media is sent once, and requests are shared."""

import asyncio
from types import SimpleNamespace

import openai
import pytest

from tests.support import services
from tests.support.chats import image, video
from tests.support.fronts import Front, uuids_alone
from tests.support.meters import Meters


@pytest.fixture(scope="module")
async def fleet(tiny):
    model = tiny("qwen3_vl", "qwen3_vl")
    pages = [services.free_address(), services.free_address()]
    async with (
        services.encoder_here(model.encoder, metrics_listen=pages[0]) as one,
        services.encoder_here(model.new_encoder(), metrics_listen=pages[1]) as other,
        services.prefill_here(model.engine) as prefill,
    ):
        flags = [f"--encoder={one}", f"--encoder={other}", f"--prefill={prefill}"]
        command = [services.MMHANDOFF, "serve", "--listen=127.0.0.1:0", "--model-name=tiny", *flags]
        with services.Process(command) as process:
            url = f"http://{await asyncio.to_thread(lambda: process.address)}/v1"
            async with openai.AsyncOpenAI(base_url=url, api_key="k", max_retries=0) as client:
                front = Front(client, "tiny")
                yield SimpleNamespace(front=front, oracle=model.oracle, meters=Meters(pages))


async def test_the_turns_of_a_chat_upload_its_video_once(fleet, files):
    await fleet.front.check_media_is_sent_once(files, fleet.oracle, fleet.meters)


@pytest.mark.parametrize("modality", ["image", "video"])
async def test_a_uuid_stands_for_media_that_was_sent_under_its_salt(fleet, files, modality):
    part = image(files.picture(152)) if modality == "image" else video(files.clip(152))
    alone = [*uuids_alone(modality, "it"), {"type": part["type"], "uuid": "it"}]
    await fleet.front.check_uuid(part | {"uuid": "it"}, alone, fleet.oracle)


async def test_a_conversation_names_its_earlier_pictures(fleet, files):
    await fleet.front.check_uuids_in_a_conversation(files, fleet.oracle)


async def test_the_items_of_a_request_are_shared(fleet, files):
    await fleet.front.check_items_are_shared(files, fleet.oracle, fleet.meters)


async def test_a_long_video_is_shared(fleet, files):
    await fleet.front.check_a_video_is_shared(files, fleet.oracle, fleet.meters)
