"""Audio from a caller's part to a model's answer, and to the encoder only once."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core import InvalidRequestError, LimitExceededError, Limits
from mmhandoff.server.admission import service_info
from mmhandoff.server.encoder import service
from tests.media.sounds import sound
from tests.support.chats import ask, audio
from tests.support.heard import RECORDINGS, Listener, input_audio
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import encoder_here, free_address, here, metric, prefill_here
from tests.support.sharing import home_of
from tests.tools.command import addresses, mmhandoff


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_audio")


@pytest.mark.parametrize(("kind", "rate", "channels"), RECORDINGS)
async def test_each_format_gives_the_one_process_answer(model, tmp_path, kind, rate, channels):
    (path := tmp_path / "recording").write_bytes(data := sound(kind, 1.5, rate, channels))
    expected = Listener(model.oracle).answer(ask(input_audio(data), "What is this?"))
    async with here(model.encoder, model.engine) as client:
        for part in (input_audio(data), audio(path), {"type": "audio", "audio": data}):
            answer = await client.chat(ask(part, "What is this?")).result()
            assert differences(answer, expected) == []


async def test_audio_is_sent_once_and_its_uuid_stands_for_it(model):
    data, page = sound("flac"), free_address()
    async with here(model.encoder, model.engine, {"metrics_listen": page}) as client:
        parts = [input_audio(data) | {"uuid": "call"}, input_audio(data)]
        parts += [{"type": "audio_url", "uuid": "call"}, input_audio(b"") | {"uuid": "call"}]
        answers = [await client.chat(ask(part)).result() for part in parts]
        assert len({answer.handoff.items[0].content_key for answer in answers}) == 1
        assert await metric(page, "file_bytes_total:upload") == len(data)
        for kind, uuid in (("audio", "other"), ("video", "call")):
            with refused("media.uuid_unknown", f"({kind})"):
                await client.encode(ask({"type": kind, "uuid": uuid}))


async def test_encoders_share_a_chats_audio(model):
    pages = [free_address(), free_address()]
    async with AsyncExitStack() as stack:
        start = stack.enter_async_context
        encoders = [await start(encoder_here(model.encoder, metrics_listen=p)) for p in pages]
        prefill = await start(prefill_here(model.engine))
        client = await start(AsyncClient(encoder=encoders, prefill=prefill))
        recordings = (sound("wav", 12 + number / 10) for number in range(100))
        chosen = [
            next(data for data in recordings if home_of(input_audio(data), encoders) == home)
            for home in encoders
        ]
        answer = await client.chat(ask(*map(input_audio, chosen))).result()
        expected = Listener(model.oracle).answer(ask(*map(input_audio, chosen)))
        assert differences(answer, expected) == []
        assert [await metric(page, "items_total:miss") for page in pages] == [1, 1]


async def test_a_bad_file_is_refused_with_its_place(model):
    async with here(model.new_encoder(limits=Limits(max_audio_seconds=2))) as client:
        with refused("media.undecodable", "content[1] (audio)", "cut off"):
            await client.encode(ask("Hear", input_audio(sound("mp3")[:5000])))
        with refused("limit.audio_seconds", "content[0] (audio)", kind=LimitExceededError):
            await client.encode(ask(input_audio(sound("opus", 3))))


async def test_a_model_that_takes_no_audio_refuses_it(rig):
    async with rig.here() as client:
        with refused("request.unsupported", "content[0] is audio", kind=InvalidRequestError):
            await client.encode(ask(input_audio(sound("wav"))))
    assert rig.encoder.prepared == []


async def test_an_encoder_from_before_audio_refuses_it_by_name(rig, monkeypatch):
    def older_info(*given, **limits):
        (info := service_info(*given, **limits)).ClearField("features")
        return info

    monkeypatch.setattr(service, "service_info", older_info)
    async with rig.here() as client:
        with refused("version.feature_unsupported", "'audio'"):
            await client.encode(ask(input_audio(sound("wav"))))


async def test_the_command_takes_an_audio_file(model, tmp_path):
    (path := tmp_path / "memo.m4a").write_bytes(data := sound("m4a", 1, 44100, 2))
    async with here(model.encoder, model.engine) as client:
        words = ["run", "--audio", path, "Who?", "--json", "--max-tokens=4"]
        done = await asyncio.to_thread(mmhandoff, *words, *addresses(client.addresses))
    expected, printed = Listener(model.oracle).answer(ask(input_audio(data), "Who?")), done.json
    assert printed["token_ids"] == expected.token_ids
    assert printed["usage"]["prompt_tokens"] == len(expected.prompt)
