"""Quantised releases: their towers in the encoder, and their originals' rows in their engines."""

import asyncio
import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers.quantizers import quantizer_finegrained_fp8

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.adapters.transformers.encoder import TransformersEncoder
from mmhandoff.adapters.transformers.engine import TransformersEngine
from mmhandoff.core import Limits, check
from tests.support import quantised, tiny_models
from tests.support.chats import ask, image
from tests.support.oracle import Oracle, differences
from tests.support.refusals import refused
from tests.support.services import here
from tests.support.tiny_models import read_json, read_weights, write_json, write_weights
from tests.tools.command import addresses, mmhandoff

RELEASES = [
    ("qwen2_vl", "gptq"),
    ("qwen2_5_vl", "awq"),
    ("qwen2_5_vl", "compressed-tensors"),
    ("qwen2_5_vl", "modelopt"),
    ("qwen3_vl", "awq"),
    ("qwen3_vl", "compressed-tensors"),
    ("qwen3_vl_moe", "fp8"),
    ("qwen3_5", "fp8"),
]


def backend(folder, **settings):
    return Backend(name="tiny", folder=folder, limits=Limits(), device="cpu", **settings)


def identity(folder, dtype="float32"):
    return Checkpoint("tiny", folder, dtype).identity


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        patches = {"patch_size": 14 if family.startswith("qwen2") else 16}
        weights = read_weights(tiny_models.build(folder, family, vision=patches))
        # As in any real tower, some are too small for float16 to hold exactly.
        [name] = (name for name in weights if name.endswith("visual.blocks.0.attn.qkv.bias"))
        weights[name][:4] = torch.tensor([1.3e-6, -2.7e-7, 1e-9, 0])
        assert not torch.equal(weights[name].half().bfloat16(), weights[name])
        write_weights(folder, weights)
        return folder

    return build


@pytest.fixture(scope="module")
def release(original, tmp_path_factory):
    @cache
    def build(family, method, tower=False):
        folder = tmp_path_factory.mktemp(method)
        plain = folder / "plain"
        return quantised.release(
            original(family), folder / "q", method, tower=tower, plain_copy=plain
        )

    return build


async def encoded(folder, files, **settings):
    async with here(TransformersEncoder(backend(folder, **settings))) as client:
        leased = await client.encode(ask(image(files.picture())))
        return await client.fetch(leased.handoff)


@pytest.fixture(scope="module")
async def handoff(original, files):
    return await encoded(original("qwen2_5_vl"), files)


@pytest.mark.parametrize(("family", "method"), RELEASES)
async def test_the_encoder_runs_a_quantised_release_without_its_quantiser(
    original, release, files, family, method
):
    encoder = TransformersEncoder(backend(release(family, method)))
    request = files.mixed()
    async with here(encoder, TransformersEngine(backend(original(family)))) as client:
        answer = await client.chat(request).result()
    assert differences(answer, Oracle(original(family)).answer(request)) == []


@pytest.mark.parametrize("method", quantised.METHODS)
def test_a_quantised_tower_is_refused_by_the_encoder(release, method):
    with refused(
        "model.unloadable", "vision tower of 'tiny' is quantised", "visual.blocks.0.attn.proj."
    ):
        TransformersEncoder(backend(release("qwen2_5_vl", method, tower=True)))


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("fp8", "requires accelerate"),
        ("awq", "requires gptqmodel"),
        ("gptq", "requires optimum"),
        ("compressed-tensors", "pip install compressed-tensors"),
        ("modelopt", "is F8_E4M3, and transformers has no quantiser"),
    ],
)
def test_the_built_in_engine_says_why_it_cannot_run_a_release(release, method, cause):
    with refused("model.unloadable", f"quantised with {method}", cause, "--engine vllm"):
        TransformersEngine(backend(release("qwen2_5_vl", method)))


async def test_with_its_quantiser_the_built_in_engine_runs_fp8_but_never_without_the_scales(
    original, release, files, monkeypatch
):
    # On a CPU it restores the weights as it loads them, and never calls that package.
    monkeypatch.setattr(quantizer_finegrained_fp8, "is_accelerate_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    dense, request = release("qwen3_vl", "fp8"), files.mixed()
    encoder = TransformersEncoder(backend(original("qwen3_vl")))
    async with here(encoder, TransformersEngine(backend(dense))) as client:
        answer = await client.chat(request).result()
    assert differences(answer, Oracle(dense.with_name("plain")).answer(request)) == []
    with refused("model.unloadable", "quantised with fp8", "ignore", "experts.down_proj_scale_inv"):
        TransformersEngine(backend(release("qwen3_vl_moe", "fp8")))


def test_a_tower_whose_plain_weights_need_a_scale_is_refused(original, tmp_path):
    weights = read_weights(shutil.copytree(original("qwen2_5_vl"), tmp_path, dirs_exist_ok=True))
    write_weights(tmp_path, weights | {"visual.blocks.1.attn.qkv.pre_quant_scale": torch.ones(32)})
    with refused("model.unloadable", "vision tower", "qkv.pre_quant_scale"):
        TransformersEncoder(backend(tmp_path))
    TransformersEngine(backend(tmp_path))


def test_a_method_that_transformers_does_not_know_is_not_run_unscaled(release, tmp_path):
    config = shutil.copytree(release("qwen2_5_vl", "fp8"), tmp_path / "model") / "config.json"
    write_json(config, read_json(config) | {"quantization_config": {"quant_method": "newer"}})
    with refused("model.unloadable", "quantised with newer", "no quantiser"):
        TransformersEngine(backend(config.parent))


@pytest.mark.parametrize(("family", "method"), RELEASES)
async def test_a_release_takes_its_originals_handoffs(original, release, files, family, method):
    handoff, ours = await encoded(original(family), files), identity(release(family, method))
    check(handoff, model=ours)
    is_saved_again = method not in ("fp8", "modelopt")
    assert (ours.vision_digest != handoff.model.vision_digest) == is_saved_again
    assert (ours.processor_digest != handoff.model.processor_digest) == is_saved_again


async def test_a_float16_engine_needs_float16_rows_and_the_refusal_says_how(
    original, release, files
):
    engine = identity(release("qwen2_5_vl", "awq"), "auto")
    with refused("model.mismatch", "'bfloat16'", "'float16'", "--dtype"):
        check(await encoded(original("qwen2_5_vl"), files, dtype="bfloat16"), model=engine)
    cast = await encoded(original("qwen2_5_vl"), files, dtype="float16")
    check(cast, model=engine)
    own = await encoded(release("qwen2_5_vl", "awq"), files, dtype="float16")
    assert cast.items[0].rows.source.data == own.items[0].rows.source.data


def in_json(file, change):
    def apply(folder):
        change(content := read_json(folder / file))
        write_json(folder / file, content)

    return apply


def in_tower(**settings):
    return in_json("config.json", lambda config: config["vision_config"].update(settings))


def in_processor(**settings):
    return in_json("preprocessor_config.json", lambda config: config.update(settings))


def by_one_bit(folder):
    weights = read_weights(folder)
    weights["visual.merger.mlp.2.weight"].view(torch.int16)[5, 7] += 1
    write_weights(folder, weights)


@pytest.mark.parametrize(
    ("digest", "change"),
    [
        ("vision_digest", by_one_bit),
        ("vision_digest", in_tower(window_size=112)),  # which is the default
        ("vision_digest", in_tower(tokens_per_second=25)),
        ("vision_digest", in_tower(hidden_act="gelu")),
        ("vision_digest", in_tower(rope_parameters={"rope_type": "axial", "rope_theta": 500.0})),
        ("processor_digest", in_processor(max_pixels=1 << 20)),
        ("processor_digest", in_processor(image_mean=[0.5] * 3)),
        ("processor_digest", in_processor(fps=1)),
        ("processor_digest", in_json("chat_template.json", lambda c: c.update(chat_template="a"))),
        ("processor_digest", lambda folder: (folder / "preprocessor_config.json").unlink()),
    ],
)
def test_a_release_that_truly_differs_needs_the_operators_word(
    release, handoff, tmp_path, digest, change
):
    change(shutil.copytree(release("qwen2_5_vl", "awq"), tmp_path, dirs_exist_ok=True))
    ours, theirs = identity(tmp_path), getattr(handoff.model, digest)
    with refused("model.mismatch", digest, theirs, "--compatible-digest"):
        check(handoff, model=ours)
    check(handoff, model=ours, compatible_digests=[theirs])


def test_so_does_one_whose_tower_is_quantised(release, handoff):
    ours = identity(release("qwen2_5_vl", "fp8", tower=True))
    with refused("model.mismatch", "vision_digest", "--compatible-digest"):
        check(handoff, model=ours)
    check(handoff, model=ours, compatible_digests=[handoff.model.vision_digest])


def test_weights_too_large_for_float16_are_still_told_apart(original, tmp_path):
    folder, forms = shutil.copytree(original("qwen2_5_vl"), tmp_path / "model"), set()
    for value in (1e5, 2e5):
        weights = read_weights(folder)
        weights["visual.merger.mlp.2.bias"][0] = value
        write_weights(folder, weights)
        forms.add(identity(folder).vision_normal_form.partition(":")[2])
    assert len(forms) == 2


def test_a_handoff_with_no_normal_forms_matches_by_its_digests_alone(original, release, handoff):
    older = replace(handoff.model, vision_normal_form="", processor_normal_form="")
    check(replace(handoff, model=older), model=identity(original("qwen2_5_vl")))
    ours = identity(release("qwen2_5_vl", "awq"))
    for receiver in (ours, replace(ours, vision_normal_form="", processor_normal_form="")):
        with refused("model.mismatch", "vision_digest"):
            check(replace(handoff, model=older), model=receiver)


@pytest.mark.parametrize("claimed", ["the engine's normal form", "the engine's digest"])
async def test_a_lease_does_not_confirm_a_normal_form_that_a_caller_wrote(
    original, files, tmp_path, claimed
):
    by_one_bit(shutil.copytree(original("qwen2_5_vl"), tmp_path, dirs_exist_ok=True))
    encoder = TransformersEncoder(backend(tmp_path))
    engine = TransformersEngine(backend(original("qwen2_5_vl")))
    digests, forms = zip(
        *(each.model.vision_normal_form.split(":") for each in (encoder, engine)), strict=True
    )
    digest, form = (digests[0], forms[1]) if "normal" in claimed else (digests[1], forms[0])
    claim = replace(encoder.model, vision_digest=digest, vision_normal_form=f"{digest}:{form}")
    async with here(encoder, engine) as client:
        leased = (await client.encode(ask(image(files.picture())))).handoff
        with refused("lease.content_mismatch", "vision_normal_form"):
            await client.generate(replace(leased, model=claim)).result()


def test_inspect_reads_a_releases_tokenizer(release, handoff, tmp_path):
    (dump := tmp_path / "dump.json").write_text(json.dumps({"input_ids": handoff.token_ids}))
    done = mmhandoff("inspect", dump, "--model", release("qwen2_5_vl", "awq"))
    assert done.status == 0 and "6 image" in done.words, done.words


async def test_check_says_what_to_give_it_for_a_release_that_transformers_cannot_run(
    original, release, files
):
    awq = release("qwen2_5_vl", "awq")
    engine = TransformersEngine(backend(awq.with_name("plain")))  # it answers as the release would
    async with here(TransformersEncoder(backend(awq)), engine) as client:
        words = "check", "--image", files.picture(), *addresses(client.addresses), "--model"
        done = await asyncio.to_thread(mmhandoff, *words, awq)
        assert done.status == 2
        for phrase in ("reference.unsupported", "quantised with awq", "unquantised release"):
            assert phrase in done.words
        done = await asyncio.to_thread(mmhandoff, *words, original("qwen2_5_vl"), "--json")
    whole = done.json["cases"][0]
    assert set(whole["layout"].values()) == {"same"}
    assert whole["logprob_gap"] > done.json["tolerance"]  # by which the operator can choose one
