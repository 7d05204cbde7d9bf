"""Both commands under the engine's pins, against the built-in back ends on current releases.

`make test-trtllm-pins` runs this, with TRTLLM_PINS naming a folder of the pinned packages.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import transformers
from safetensors.torch import save_file

from mmhandoff.client import AsyncClient
from tests.support import services
from tests.support.chats import ask, image
from tests.support.oracle import differences

PINNED = {"PYTHONPATH": os.environ["TRTLLM_PINS"]}


@pytest.fixture
def qwen(tiny):
    return tiny("qwen3_vl", dtype="float32")  # the engine runs the dtype that was saved


def command(kind, folder, *flags):
    stand_in = [sys.executable, "-m", "tests.trtllm.stand_in", "affected"]
    flags = ["--engine=trtllm", f"--model={folder}", "--listen=127.0.0.1:0", *flags]
    return services.Process([*stand_in, kind, *flags], **PINNED)


def layout_of(handoff):
    items = [replace(item, rows=replace(item.rows, source=None)) for item in handoff.items]
    return replace(handoff, items=items)


def test_the_pins_take_effect():
    code = "from importlib.metadata import version; print(version('transformers'))"
    pinned = subprocess.check_output([sys.executable, "-c", code], env=os.environ | PINNED)
    assert pinned.decode().strip() == "5.5.4" != transformers.__version__


async def test_either_encoder_feeds_either_engine_with_one_identity_and_layout(qwen, files):
    with (
        command("encoder", qwen.folder, "--inline-bytes=0") as pinned_encoder,
        command("prefill", qwen.folder, '--engine-args={"max_seq_len": 4096}') as pinned_prefill,
    ):
        async with (
            services.encoder_here(qwen.encoder) as encoder,
            services.prefill_here(qwen.engine) as prefill,
        ):
            pairs = list(
                product((pinned_encoder.address, encoder), (pinned_prefill.address, prefill))
            )
            for rate in (0, 0.5):
                request, layouts = files.mixed(video_pruning_rate=rate), set()
                wanted = qwen.oracle.answer(request)
                for first, second in pairs:
                    async with AsyncClient(encoder=first, prefill=second) as client:
                        answer = await client.chat(request).result()
                    assert differences(answer, wanted) == []
                    layouts.add(layout_of(answer.handoff))
                assert len(layouts) == 1


async def test_qwen2_5s_video_times_are_the_same_from_the_pinned_encoder(tiny, files):
    """The pinned transformers has other positions for it, which must play no part."""
    model = tiny("qwen2_5_vl", dtype="float32")
    with command("encoder", model.folder) as encoder, command("prefill", model.folder) as prefill:
        async with AsyncClient(encoder=encoder.address, prefill=prefill.address) as client:
            small = {"fps": 2, "size": {"shortest_edge": 1024, "longest_edge": 2048}}
            for request in (files.mixed(), files.mixed(mm_processor_kwargs=small)):
                answer = await client.chat(request).result()
                assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.parametrize("model_type", ["llava_next", "qwen3_5_moe"])
async def test_the_built_in_encoder_feeds_a_pinned_engine(tiny, files, model_type, tmp_path):
    model = tiny(model_type)
    # The stand-in loads with the pinned transformers, which misses experts that were saved apart.
    shutil.copytree(model.folder, folder := tmp_path / "fused")
    if model_type == "qwen3_5_moe":
        save_file(model.oracle.model.state_dict(), folder / "model.safetensors")
    request = ask(image(files.picture(0, 192, 96)), " and ", image(files.picture(1, 32, 96)))
    with command("prefill", folder) as prefill:
        async with (
            services.encoder_here(model.encoder) as encoder,
            AsyncClient(encoder=encoder, prefill=prefill.address) as client,
        ):
            answer = await client.chat(request).result()
    assert differences(answer, model.oracle.answer(request)) == []
