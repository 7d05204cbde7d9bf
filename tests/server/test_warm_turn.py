"""A later turn of a chat about a video, on the built-in engine."""

import pytest

from tests.support import services
from tests.support.chats import ask, turn, video
from tests.support.oracle import differences


@pytest.mark.parametrize("transport", ["shared_memory", "bulk_socket", "grpc"])
@pytest.mark.parametrize("rate", [0, 0.5])
async def test_a_later_turn_fetches_no_rows(qwen, files, transport, rate):
    request = ask(video(files.clip(0, 128, 128)), video_pruning_rate=rate)
    metrics = services.free_address()
    encoder = {"bulk_listen": "127.0.0.1:0", "metrics_listen": metrics}
    engine = qwen.new_engine(prefix_cache_bytes=1 << 24)
    async with services.here(qwen.encoder, engine, encoder, {"transport": transport}) as client:
        first = await client.chat(request).result()
        request["messages"] += [turn("assistant", "A clip."), turn("user", "Of what?")]
        later = await client.chat(request).result()
        num_bytes = first.handoff.items[0].rows.num_bytes
        if transport != "shared_memory":  # there, the encoder counts the rows that are pinned
            sent = f"row_bytes_total:{transport}"
            await services.until_metric(metrics, sent, lambda value: value == num_bytes)
        await services.until_nothing_is_held(client)
    assert differences(later, qwen.oracle.answer(request)) == []
    assert (first.usage.fetched_bytes, later.usage.fetched_bytes) == (num_bytes, 0)
    assert later.usage.cached_tokens >= first.usage.prompt_tokens
