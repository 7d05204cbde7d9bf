"""Audio through Dynamo's front end."""

from tests.media.sounds import sound
from tests.support import services
from tests.support.chats import ask, audio
from tests.support.fronts import Front
from tests.support.heard import Listener, input_audio

MODEL = "tiny/audio"


async def test_both_forms_of_audio_give_the_one_process_answer(cluster, tiny, tmp_path):
    model, front = tiny("qwen2_audio"), Front(cluster.openai, MODEL, reports_ids=False)
    (path := tmp_path / "memo").write_bytes(memo := sound("m4a", 1, 44100, 2))
    inline, linked = input_audio(sound("wav", 2, 8000)), audio(path)
    async with (
        services.here(model.encoder, model.engine) as client,
        cluster.serving(MODEL, client.addresses),
    ):
        for parts in ([inline], [linked], [inline, "and", linked]):
            like = ask(*(input_audio(memo) if part is linked else part for part in parts))
            assert await front.differences(ask(*parts), Listener(model.oracle), like) == []
