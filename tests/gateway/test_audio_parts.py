"""Audio from the official client."""

import openai
import pytest

from tests.media.sounds import sound
from tests.support.chats import ask, audio
from tests.support.heard import RECORDINGS, Listener, input_audio
from tests.support.services import here


@pytest.fixture
def model(tiny):
    return tiny("qwen2_audio")


async def test_each_format_gives_the_one_process_answer(model, endpoint, tmp_path):
    async with here(model.encoder, model.engine) as client, endpoint(client) as front:
        for kind, rate, channels in RECORDINGS:
            (path := tmp_path / kind).write_bytes(data := sound(kind, 1.5, rate, channels))
            request = ask(input_audio(data), "Who?")
            for each in (request, ask(audio(path), "Who?")):
                assert await front.differences(each, Listener(model.oracle), request) == []


async def test_a_local_file_and_a_cut_off_one_are_refused(model, endpoint, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(data := sound("wav"))
    async with here(model.encoder, model.engine) as client, endpoint(client) as front:
        for part, rule in [
            (audio(path.as_uri()), "media.local_file"),
            ({"type": "audio", "audio": str(path)}, "media.local_file"),
            ({"type": "input_audio", "input_audio": {"data": path.as_uri()}}, "media.bad_url"),
            (input_audio(data[:9000]), "cut off"),
        ]:
            with pytest.raises(openai.BadRequestError, match=rule):
                await front.create(ask(part))
