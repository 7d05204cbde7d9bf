"""A published checkpoint on the shared path. The first SmolVLM has the type idefics3."""

import pytest
from PIL import Image, ImageDraw

from mmhandoff.client import Client
from tests.support import services
from tests.support.chats import ask, image
from tests.support.oracle import Oracle, differences

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.slow
def test_an_image_matches_transformers_and_is_understood(tmp_path):
    picture = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(picture).ellipse((120, 70, 280, 230), fill="red")
    picture.save(path := tmp_path / "circle.png")
    options = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_tokens": 16}
    request = ask(image(path), "What colour is the circle?", **options)
    flags = {"prefill_flags": ["--chunk-tokens=20"]}
    with services.both(MODEL, "--device=cpu", **flags) as both, Client(**both) as client:
        answer = client.chat(request).result()
    assert answer.handoff.items[0].gridless_rows == 64
    assert differences(answer, Oracle(MODEL).answer(request)) == []
    assert "red" in answer.text.lower()
