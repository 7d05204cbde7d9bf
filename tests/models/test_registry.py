"""Types that are not listed: refused, allowed by a flag, or added by a separate package."""

import json
import re
import shutil

import pytest
import tomllib

from mmhandoff.adapters.models.families import FAMILIES, family_of
from mmhandoff.client import Client
from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import here

# A process that has this on its path does not list InternVL, as if it were new in transformers.
_UNLIST = "from mmhandoff.adapters.models.families import FAMILIES\ndel FAMILIES['internvl']\n"


def install(folder, module, source, entry_points):
    (folder / f"{module}.py").write_text(source)
    (metadata := folder / f"{module}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    lines = [f"{name} = {value}" for name, value in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[mmhandoff.families]", *lines]))


@pytest.mark.parametrize(
    ("model_type", "allowed", "phrases"),
    [
        ("gemma3n", (), ["mmhandoff check", "--allow-model-type gemma3n", "qwen3_vl"]),
        ("gemma3n", ("voxtral",), ["mmhandoff check"]),
        ("mllama", ("mllama",), ["cross-attention"]),
    ],
)
def test_an_unlisted_type_is_refused_with_a_reason_or_a_way(
    qwen, tmp_path, model_type, allowed, phrases
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for start in (qwen.new_encoder, qwen.new_engine):
        with refused("model.unsupported", repr(model_type), *phrases):
            start(folder=tmp_path, allowed_types=allowed)


async def test_an_allowed_type_is_served_with_a_warning(tiny, files, monkeypatch, caplog):
    model = tiny("gemma4")
    monkeypatch.delitem(FAMILIES, "gemma4")
    halves = [start(allowed_types=("gemma4",)) for start in (model.new_encoder, model.new_engine)]
    assert "'gemma4' is not listed" in caplog.text
    async with here(*halves) as client:
        answer = await client.chat(request := ask("What is")).result()
        with refused("model.unsupported", "2 runs", "FrameFormat"):
            await client.encode(ask(video(files.clip())))
    assert differences(answer, model.oracle.answer(request)) == []


@pytest.mark.slow
def test_the_flag_reaches_both_services(tiny, files, tmp_path):
    model, request = tiny("internvl"), ask(image(files.picture()), "What is this?")
    (tmp_path / "sitecustomize.py").write_text(_UNLIST)
    flag = "--allow-model-type=internvl"
    with services.both(model.folder, flag, PYTHONPATH=tmp_path) as both, Client(**both) as client:
        assert differences(client.chat(request).result(), model.oracle.answer(request)) == []


def test_the_package_in_the_docs_adds_a_family(tiny, files, tmp_path):
    model, page = tiny("internvl"), (services.ROOT / "docs/models.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page.split("## Adding a family")[1], re.S))
    project = tomllib.loads(blocks["toml"])["project"]
    install(
        tmp_path, "my_families", blocks["python"], project["entry-points"]["mmhandoff.families"]
    )
    (tmp_path / "sitecustomize.py").write_text(_UNLIST)
    request = ask(image(files.picture()), video(files.clip()), "Compare them")
    with services.both(model.folder, PYTHONPATH=tmp_path) as both, Client(**both) as client:
        assert differences(client.chat(request).result(), model.oracle.answer(request)) == []


@pytest.mark.parametrize(
    ("name", "source", "phrase"),
    [
        ("absent", "", "FAMILY"),
        ("a_class", "FAMILY = Family", "not a Family"),
        ("a_string", "FAMILY = Family(modalities='image')", "modalities"),
    ],
)
def test_a_broken_package_is_named_and_harms_no_other_type(
    tmp_path, monkeypatch, name, source, phrase
):
    source = f"from mmhandoff.adapters.family import Family\n{source}\n"
    install(tmp_path, name, source, {"mine": f"{name}:FAMILY"})
    monkeypatch.syspath_prepend(tmp_path)
    with refused("model.unloadable", "'mine'", f"{name}:FAMILY", phrase):
        family_of("mine")
    assert family_of("gemma3").attends_both_ways


@pytest.mark.parametrize(
    ("frames", "rule"),
    [
        ("start='<img>', end='</img>', label='Picture.*'", "timestamps.tokens_missing"),
        ("start='</img>', end='<img>', label='Frame.*'", "markers.missing"),
    ],
)
async def test_a_wrong_description_fails_loudly(tiny, files, tmp_path, monkeypatch, frames, rule):
    model, module = tiny("internvl"), rule.replace(".", "_")
    source = (
        "from mmhandoff.adapters.family import *\nFAMILY = Family(modalities=('image', 'video'), "
        f"video_has_image_pads=True, frames=FrameFormat({frames}))"
    )
    install(tmp_path, module, source, {"internvl": f"{module}:FAMILY"})
    monkeypatch.syspath_prepend(tmp_path)
    async with here(model.new_encoder()) as client:
        with refused(rule):
            await client.encode(ask(video(files.clip())))


def test_a_setting_that_shapes_rows_is_in_the_digest_and_the_language_model_is_not(tiny, tmp_path):
    model = tiny("llava_onevision")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())

    def identity_with(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        found = model.new_encoder(folder=tmp_path).model
        return found.vision_digest, found.vision_normal_form.partition(":")[2]

    same = identity_with()
    assert identity_with(text_config=config["text_config"] | {"rms_norm_eps": 0.1}) == same
    assert set(identity_with(vision_feature_layer=0)).isdisjoint(same)
