"""vLLM's own models, which derive positions themselves."""

import logging
import shutil

import pytest
from vllm import EngineArgs
from vllm.config import CompilationConfig

from mmhandoff.adapters.vllm import describe, engine_args, render
from mmhandoff.adapters.vllm.target import without_tower
from mmhandoff.core.positions import with_implied_positions
from tests.support.chats import ask, image, video
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.vllm.bench import Bench, greedy, stock
from tests.vllm.environment import SMALL

NO_MEDIA = {"limit_mm_per_prompt": {"image": 0, "video": 0}}


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_stock_model_is_right_where_it_derives_our_positions(model, files, family):
    own, request = model(family), files.mixed()
    (expected,) = own.answers(request)
    with Bench(own, **stock(own)) as bench, own.client.encode(request) as leased:
        cuts = range(1, len(expected.prompt), 9)
        for handoff in (leased, own.client.fetch(leased)):
            assert bench.sweep(lambda own=handoff: bench.render(own), expected, cuts) == {}
        with refused("engine.plugin_needed", "items[0] is pruned"):
            bench.render(own.inline(files.mixed(video_pruning_rate=0.5)))


def config_of(model, folder=None, **given):
    arguments = engine_args(folder or model.folder, **SMALL | {"dtype": model.dtype} | given)
    return EngineArgs(**arguments).create_engine_config()


def target_of(model, folder=None, **given):
    return describe(config_of(model, folder, **given))


def test_positions_that_a_stock_model_would_not_derive_are_refused(model, files):
    own = model("qwen2_5_vl")
    handoff = own.inline(ask(video(files.clip()), mm_processor_kwargs={"fps": 2}))
    uneven = with_implied_positions(edit(handoff, "items.0.groups.2.time_offset", 9))
    render(uneven, target_of(own), greedy())
    with refused("engine.positions_differ", "vLLM derives [", "plug-in"):
        render(uneven, target_of(own, **stock(own)), greedy())


def test_leased_rows_need_the_connector(qwen, files):
    target = target_of(qwen, ec_transfer_config=None)
    with qwen.client.encode(ask(image(files.picture()))) as leased:
        render(qwen.client.fetch(leased), target, greedy())
        with refused("engine.connector_needed", "fetch()"):
            render(leased, target, greedy())


def test_an_item_that_vllm_would_never_schedule_is_refused(qwen, files):
    small = {"size": {"shortest_edge": 1024, "longest_edge": 16384}}
    target = target_of(
        qwen, mm_processor_kwargs=small, max_num_batched_tokens=32, encoder_cache_size=1024
    )
    with refused("limit.item_rows", "has 64 rows", "takes 32"):
        render(qwen.inline(ask(image(files.picture(0, 256, 256)))), target, greedy())


@pytest.mark.parametrize(
    ("given", "rule", "phrase"),
    [
        ({"video_pruning_rate": 0.5}, "engine.pruning_enabled", "video_pruning_rate in requests"),
        ({**NO_MEDIA, "ec_transfer_config": None}, "setting.invalid", "enable_mm_embeds"),
        ({"intake": {"gpu": 0}}, "setting.invalid", "CUDA IPC"),
        ({"intake": {"no_such_flag": 1}}, "setting.invalid", "no_such_flag"),
    ],
)
def test_an_engine_that_would_answer_wrongly_is_refused(qwen, given, rule, phrase):
    with refused(rule, phrase):
        target_of(qwen, **given)


@pytest.mark.parametrize("given", [NO_MEDIA, {"language_model_only": True}])
def test_only_the_plugin_can_do_without_the_tower(qwen, given):
    assert target_of(qwen, **given).max_item_rows == target_of(qwen).max_item_rows
    with refused("setting.invalid", "deepstack"):
        target_of(qwen, **given, **stock(qwen))


def test_a_front_leaves_the_tower_out_unless_it_is_needed(qwen):
    graphs = {"cudagraph_mm_encoder": True}
    assert without_tower(qwen.folder, compilation_config=0)["language_model_only"]
    for given in (
        stock(qwen),
        {"language_model_only": False},
        {"compilation_config": graphs},
        {"compilation_config": CompilationConfig(**graphs)},
    ):
        assert not without_tower(qwen.folder, **given).get("language_model_only")


@pytest.mark.parametrize(
    ("device", "given", "warned"),
    [
        ("cuda", {}, ["gpu_memory_utilization"]),
        ("cpu", {}, []),
        ("cuda", {"gpu_memory_utilization": 0.5}, []),
        ("cuda", {"kv_cache_memory_bytes": 1 << 20}, []),
        ("cpu", {"compilation_config": {"cudagraph_mm_encoder": True}}, ["cudagraph_mm_encoder"]),
    ],
)
def test_settings_that_would_surprise_on_a_gpu_are_warned_of(qwen, caplog, device, given, warned):
    unbounded = {"gpu_memory_utilization": None, "kv_cache_memory_bytes": None}
    config = config_of(qwen, **unbounded | given)
    config.device_config.device_type = device
    caplog.set_level(logging.ERROR)  # as vLLM's server leaves the root logger
    caplog.handler.setLevel(logging.NOTSET)
    describe(config)
    ours = [each.message for each in caplog.records if each.name == "mmhandoff.vllm"]
    assert [message.split()[0] for message in ours] == warned


def test_a_qwen3_checkpoint_that_vllm_would_rotate_otherwise_is_refused(qwen, tmp_path):
    config = shutil.copytree(qwen.folder, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("mrope_interleaved", "unused"))
    with refused("model.unsupported", "mrope_interleaved"):
        target_of(qwen, config.parent)
