"""`check` on what Qwen lacks: audio, gridless items, labels, uncuttable runs and no listing."""

from dataclasses import replace

import pytest

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.adapters.models.unserved import UNSERVED
from mmhandoff.diagnostics import cases as cases_module
from mmhandoff.diagnostics.filler import FILLERS
from tests.support import services
from tests.tools import faulty
from tests.tools.command import mmhandoff
from tests.tools.served import case, cases, media, tools_for

WHOLE, INSIDE = "the prompt as it is", "chunk cut inside a run"


class Watch:
    """Records where each window began, and whether the tokens on either side are pads."""

    def __init__(self):
        self.cuts, self.hits = set(), set()

    def __call__(self, engine):
        def generate(prompt, rows, sampling):
            mask, starts = prompt.window(0, prompt.num_tokens).media_mask.tolist(), []

            def window(start, stop):
                if start:
                    (self.cuts if starts else self.hits).add((start, *mask[start - 1 : start + 1]))
                starts.append(start)
                return prompt.window(start, stop)

            return engine.generate(faulty.Proxy(prompt, window=window), rows, sampling)

        return faulty.Proxy(engine, generate=generate)


async def checked(model, *flags, **settings):
    async with tools_for(model, **settings) as tools:
        return await tools.check(*flags)


async def unlisted(model, model_type, monkeypatch, *flags, **settings):
    monkeypatch.delitem(FAMILIES, model_type, raising=False)
    settings["allowed_types"] = (model_type,)
    return await checked(model, *flags, encoder=model.new_encoder(**settings), **settings)


@pytest.mark.parametrize("model_type", ["qwen2_audio", "llava_onevision", "internvl", "glm4v"])
async def test_each_cut_and_hit_falls_where_its_case_says(tiny, files, model_type):
    flags = () if model_type == "qwen2_audio" else media(files, "video")
    record = (await checked(tiny(model_type), "--json", *flags, spoil=(seen := Watch()))).json
    assert (record["verdict"], cases(record, "not exercised")) == ("passed", set())
    assert record["proved"] == ["video" if flags else "audio"]
    expected = [
        (seen.cuts, "chunk cut at first pad", False, True),
        (seen.cuts, INSIDE, True, True),
        (seen.cuts, "chunk cut after last pad", True, False),
        (seen.hits, "prefix hit to first pad", False, True),
        (seen.hits, "prefix hit into a run", True, True),
    ]
    if FAMILIES[model_type].frames:
        expected.append((seen.hits, "prefix hit to last frame", False, False))
    for made, name, *pads in expected:
        assert (case(record, name)["index"], *pads) in made, name


async def test_frames_with_no_label_are_hit_inside_and_between(tiny, files, monkeypatch):
    model, family = tiny("internvl"), FAMILIES["internvl"]
    bare = replace(family, frames=replace(family.frames, label=""))
    monkeypatch.setitem(FAMILIES, "internvl", bare)
    encoder = model.new_encoder()
    assert encoder.model.format.frame_label == "none"
    record = (await checked(model, "--json", encoder=encoder)).json
    assert cases(record, "passed") >= {"prefix hit into a run", "prefix hit to last frame"}


@pytest.mark.parametrize("filler", FILLERS[1:])
async def test_each_kind_of_filler_brings_a_pad_to_a_cut(tiny, files, monkeypatch, filler):
    monkeypatch.setattr(cases_module, "FILLERS", [filler])
    flags = "--json", *media(files, "audio")
    done = await checked(tiny("qwen2_audio"), *flags, spoil=(seen := Watch()), prefix_cache_bytes=0)
    at_first_pad = case(done.json, "chunk cut at first pad")
    assert at_first_pad["result"] == "passed"
    assert (at_first_pad["index"], False, True) in seen.cuts


async def test_the_samples_cover_a_model_that_sees_and_hears(tiny):
    done = await checked(tiny("gemma4"), prefix_cache_bytes=0)
    assert done.status == 0, done.words
    for phrase in ("case, on video", "case, on audio", "the cut was moved"):
        assert done.words.count(phrase) == 1
    assert "--allow-model-type" not in done.words


async def test_a_model_without_video_refuses_a_frame_count(tiny):
    done = await checked(tiny("qwen2_audio"), "--num-frames=2")
    assert (done.status, "this model takes no video" in done.words) == (2, True)


@pytest.mark.parametrize("model_type", ["glm4v", "smolvlm"])
async def test_it_says_when_transformers_cannot_take_an_image_beside_a_video(
    tiny, files, model_type
):
    done = await checked(tiny(model_type), "--json", *media(files, "image"), *media(files, "video"))
    assert (done.status, done.json["error"]["rule"]) == (2, "reference.unsupported")
    assert "check each kind alone" in done.json["error"]["message"]


@pytest.mark.parametrize("kind", [faulty.TransformersEngine, faulty.HitsWholeBlocks])
async def test_a_cut_or_hit_in_an_uncuttable_run_is_shown_to_have_moved(tiny, kind):
    record = (await checked(tiny("gemma3"), "--json", kind=kind, spoil=(seen := Watch()))).json
    assert (record["verdict"], cases(record, "not exercised")) == ("passed", set())
    assert not any(before and after for _, before, after in seen.cuts | seen.hits)
    for name in (INSIDE, "prefix hit into a run", "prefix hit to last pad"):
        assert "was moved" in case(record, name)["notes"][0]


async def test_a_cut_that_the_tolerance_would_hide_is_not_called_moved(tiny):
    done = await checked(tiny("gemma3"), "--json", "--tolerance=50", prefix_cache_bytes=0)
    assert case(done.json, INSIDE)["result"] == "not exercised"


@pytest.mark.parametrize(
    ("kind", "name", "note"),
    [
        (faulty.CutsAnywhere, INSIDE, ""),
        (faulty.AsksTheCoreToCutAnywhere, INSIDE, "window.inside_run"),
        (faulty.HitsAnywhere, "prefix hit to last pad", "the hit ended inside the uncuttable run"),
    ],
)
async def test_an_engine_that_cuts_an_uncuttable_run_fails(tiny, kind, name, note):
    done = await checked(tiny("gemma3"), "--json", kind=kind)
    assert (done.status, done.json["proved"]) == (1, [])
    assert name in cases(done.json, "failed")
    assert case(done.json, WHOLE)["result"] == "passed"
    found = case(done.json, name)
    assert note in found["notes"][0] if note else found["logprob_gap"] > 1e-3, found["notes"]


@pytest.mark.parametrize("flags", [(), ("--tolerance=0.25",)])
async def test_gemma_as_an_ordinary_family_fails_and_is_told_why(tiny, monkeypatch, flags):
    done = await unlisted(tiny("gemma3"), "gemma3", monkeypatch, *flags, prefix_cache_bytes=0)
    assert done.status == 1
    assert "register its family with attends_both_ways=True" in done.words
    assert "--allow-model-type" not in done.words


async def test_an_unlisted_type_is_proved_for_the_kinds_that_passed(tiny, files, monkeypatch):
    model = tiny("glm4v")  # its video needs a FrameFormat
    record = (await unlisted(model, "glm4v", monkeypatch, "--json", prefix_cache_bytes=0)).json
    assert (record["proved"], record["not_proved"]) == (["image"], ["video"])
    assert record["allow_flag"] == "--allow-model-type glm4v"
    [refused] = [each for each in record["cases"] if each["media"] == ["video"]]
    assert refused["notes"][0].startswith("the encoder refuses it")
    done = await unlisted(model, "glm4v", monkeypatch, *media(files, "image"), prefix_cache_bytes=0)
    assert "is proved for image." in done.words
    assert "Not proved: video." in done.words


async def test_an_unlisted_type_that_treats_two_images_otherwise_than_one_fails(tiny, monkeypatch):
    model, flags = tiny("llava_onevision"), ["--json"]
    done = await unlisted(model, "llava_onevision", monkeypatch, *flags, prefix_cache_bytes=0)
    assert (done.status, done.json["allow_flag"]) == (1, None)
    assert case(done.json, WHOLE)["layout"]["ids"] == "differs"


def test_its_own_services_run_an_unlisted_type_with_no_flag(tiny, tmp_path, monkeypatch):
    folder = tiny("llava").folder
    unlist = "from mmhandoff.adapters.models.families import FAMILIES; del FAMILIES['llava']"
    (tmp_path / "sitecustomize.py").write_text(unlist)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{services.ROOT}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delitem(FAMILIES, "llava")
    done = mmhandoff("check", "--model", folder, "--device=cpu")
    assert done.status == 0, done.words
    assert done.out.splitlines()[-1] == (
        "The type llava is not listed. This checkpoint is proved for image. "
        "To serve it, give both services --allow-model-type llava"
    )


def test_a_type_that_is_known_not_to_work_is_refused_before_anything_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(UNSERVED, "odd", "it reads media by cross-attention")
    (tmp_path / "config.json").write_text('{"model_type": "odd"}')
    done = mmhandoff("check", "--model", tmp_path)
    assert done.status == 2
    assert done.err.startswith("mmhandoff: model.unsupported: model type 'odd' cannot be served")
