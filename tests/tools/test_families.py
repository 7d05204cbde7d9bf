"""`inspect` and `diff` on real handoffs of other families than Qwen, and all tools on all types."""

import json
import shutil
from dataclasses import replace

import pytest

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.core.shapes import NO_GRID, with_features
from mmhandoff.diagnostics import plot
from mmhandoff.diagnostics.files import read_handoff
from mmhandoff.diagnostics.prompt import Role, prompt_of
from mmhandoff.diagnostics.vocabulary import Vocabulary
from tests.support.layouts import Movie, Picture, edit, model, write
from tests.tools.command import mmhandoff
from tests.tools.served import cases, media, tools_for

COUNTED = ("timestamp", "label", "image_pad", "video_pad", "audio_pad")


@pytest.fixture
def saved(tiny, files, tmp_path):
    async def save(model_type, *modalities):
        flags = [flag for modality in modalities for flag in media(files, modality)]
        async with tools_for(tiny(model_type)) as tools:
            done = await tools.encode(path := tmp_path / "saved", *flags, "What is this?")
        assert "[0, 0, 0]" not in done.out
        return path

    return save


def agrees_with_its_dump(path, folder, put):
    """The tokenizer alone finds the runs and labels that the handoff declares."""
    dump = put(read_handoff(path).token_ids)
    ours, theirs = (
        mmhandoff("inspect", each, "--model", folder, "--json") for each in (path, dump)
    )
    assert (ours.json["valid"], theirs.json["violations"]) == (True, [])
    assert theirs.json["runs"] == ours.json["runs"]
    assert [theirs.json["tokens"][kind] for kind in COUNTED] == [
        ours.json["tokens"][kind] for kind in COUNTED
    ]
    assert mmhandoff("diff", path, dump, "--model", folder).status == 0
    return ours.json


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
async def test_every_tool_works_on_every_listed_type(
    tiny, files, put, tmp_path, monkeypatch, model_type
):
    # Decoding takes most of the time, and one step of it shows the delta.
    monkeypatch.setattr("mmhandoff.diagnostics.cases._ANSWER_TOKENS", 2)
    served, path = tiny(model_type), tmp_path / "saved"
    async with tools_for(served, chunk_tokens=32) as tools:
        for modality in (modalities := FAMILIES[model_type].modalities):
            await tools.encode(path, *media(files, modality), "What is this?")
            record = agrees_with_its_dump(path, served.folder, put)
            assert record["tokens"][f"{modality}_pad"] == record["items"][0]["rows"]["shape"][0]
            assert "[0, 0, 0]" not in mmhandoff("inspect", path).out
            ids, first = read_handoff(path).token_ids, record["runs"][0][0]
            found = mmhandoff("diff", path, put(ids[:first] + ids[first + 1 :]), "--json").json
            assert found["verdict"].endswith("1 token missing, of which 1 is a pad")

            if modality == "image" and "video" in modalities:
                continue  # as for `check`'s own samples
            report = (await tools.check("--json", *media(files, modality))).json
            assert report.get("proved") == [modality], report
            unreached = [
                each["notes"]
                for each in report["cases"]
                if each["case"] not in cases(report, "passed")
            ]
            assert all(notes == ["the service reuses no prefixes"] for notes in unreached), report


async def test_it_shows_gridless_items_labels_audio_and_uncuttable_runs(saved, tiny, put, tmp_path):
    path = await saved("gemma4", "image", "video", "audio")
    handoff = read_handoff(path)
    done = mmhandoff("inspect", path, "--plot", tmp_path / "plot.png")
    assert done.status == 0
    for number, item in enumerate(handoff.items):
        assert f"Item {number}: {item.modality}, {item.num_pads} gridless rows" in done.words
    for phrase, count in [
        ("[0, 0, 0]", 0),
        ("labels before each frame group", 1),
        ("cuts none inside a run", 2),
        ("requires audio, gridless, frame_labels, uncuttable_runs", 1),
        ("l label | marker I image pad V video pad A audio pad", 1),
    ]:
        assert done.words.count(phrase) == count, phrase
    items = agrees_with_its_dump(path, tiny("gemma4").folder, put)["items"]
    assert [(each["grid"], each["uncuttable"], len(each["labels"])) for each in items] == [
        *((None, True, 0), (None, True, 2), (None, False, 0))
    ]
    prompt = prompt_of(handoff)
    head = plot.picture(prompt, prompt.ids < 0, []).subfigs[0]
    assert "in 4 runs, 3 uncuttable" in head.texts[0].get_text()
    assert {"audio", "label"} <= {text.get_text() for text in head.legends[0].texts}


@pytest.mark.parametrize(("model_type", "side"), [("glm4v", "after"), ("kimi_k25", "before")])
async def test_labels_that_an_engine_drops_are_counted(saved, tiny, put, model_type, side):
    path, folder = await saved(model_type, "image", "video"), tiny(model_type).folder
    count = agrees_with_its_dump(path, folder, put)["tokens"]["label"]
    prompt = prompt_of(read_handoff(path))
    bare = put(prompt.ids[prompt.roles != Role.LABEL].tolist())
    for whole in (path, put(prompt.ids.tolist())):
        record = mmhandoff("diff", whole, bare, "--model", folder, "--json").json
        assert record["tokens"]["details"]["missing"]["label_tokens"] == count > 1
    assert f"labels {side} each frame group" in mmhandoff("inspect", path).words


async def test_a_dump_that_lacks_a_label_fails(saved, tiny, put):
    prompt = prompt_of(read_handoff(await saved("gemma4", "video")))
    bare = put(prompt.ids[prompt.roles != Role.LABEL].tolist())
    done = mmhandoff("inspect", bare, "--model", tiny("gemma4").folder)
    assert (done.status, done.words.count("has no label before it")) == (1, 2)


async def test_a_marker_that_is_also_a_word_is_text_in_the_question(saved, tiny):
    handoff = read_handoff(await saved("kimi_k25", "video"))
    word = handoff.model.format.group_start_ids[1]
    prompt = prompt_of(replace(handoff, token_ids=(*handoff.token_ids, word)))
    labelled = Vocabulary(str(tiny("kimi_k25").folder)).label(replace(prompt, handoff=None))
    for roles in (prompt.roles, labelled.roles):
        assert (roles[prompt.ids == word][0], roles[-1]) == (Role.MARKER, Role.TEXT)


@pytest.mark.parametrize(("model_type", "modality"), [("qwen3_vl", "video"), ("gemma3", "image")])
async def test_an_unlisted_types_dump_is_still_read(
    saved, tiny, put, tmp_path, model_type, modality
):
    path = await saved(model_type, modality)
    folder = shutil.copytree(tiny(model_type).folder, tmp_path / "renamed")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    record = agrees_with_its_dump(path, folder, put)
    done = mmhandoff("inspect", put(read_handoff(path).token_ids), "--model", folder, "--json")
    assert done.json["tokens"]["marker"] >= record["tokens"]["marker"] > 0


def pruned(*kept):
    movie = Movie(2, 1, 2, kept=list(kept) or None)
    return with_features(write(1, movie, 1, identity=model("plain", framed=False)))


def test_prunings_that_leave_the_same_plain_prompt_are_told_apart(put):
    ours, theirs = put(pruned(1, 1, 1, 0)), put(pruned(1, 1, 0, 1))
    shown = mmhandoff("inspect", ours)
    assert (shown.status, "kept 3 of 4 rows" in shown.words) == (0, True)
    record = mmhandoff("diff", ours, theirs, "--json").json
    assert record["verdict"] == "cell 2 of item 0 is kept only in A"
    assert mmhandoff("diff", ours, ours, "--json").json["pruning"]["status"] == "same"
    record = mmhandoff("diff", put(pruned()), put(pruned(1, 1, 1, 1)), "--json").json
    assert record["verdict"] == "item 0 is pruned only in B"


def test_gridless_items_are_compared_by_their_rows(put):
    with_grid = write(1, Picture(), 1, identity=model("plain"))
    without = with_features(
        edit(edit(with_grid, "items.0.grid", NO_GRID), "items.0.gridless_rows", 4)
    )
    record = mmhandoff("diff", put(with_grid), put(without), "--json").json
    assert record["verdict"] == "item 0 is image [1, 4, 4] in A and image 4 gridless rows in B"
