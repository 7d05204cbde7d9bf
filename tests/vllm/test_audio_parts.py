"""Audio parts, as vLLM's server holds them, become the SDK's."""

import pytest

from mmhandoff.adapters.vllm.chats import take_media
from mmhandoff.client.request import read_chat
from tests.support.chats import ask, audio
from tests.support.heard import input_audio


def wire_of(part):
    _, media = take_media(ask(part)["messages"])
    return read_chat(ask(*media), local_files=False)


@pytest.mark.parametrize("more", [{}, {"uuid": "call"}])
def test_each_form_gives_the_files_bytes(more):
    expected = read_chat(ask({"type": "audio", "audio": b"sound"} | more))
    for part in (input_audio(b"sound"), audio("data:,sound"), {"audio_url": "data:,sound"}):
        assert wire_of(part | more) == expected


def test_each_form_of_a_uuid_alone_stands_for_audio():
    expected = read_chat(ask({"type": "audio", "uuid": "call"}))
    empty = [{"type": kind, kind: None} for kind in ("input_audio", "audio_url", "audio_embeds")]
    for part in (*empty, input_audio(b"")):
        assert wire_of(part | {"uuid": "call"}) == expected
