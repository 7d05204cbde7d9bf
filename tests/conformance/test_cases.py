"""The data itself, and its run on this library."""

import base64
import json
import re
import struct
from dataclasses import replace

import pytest

from mmhandoff.conformance.cases import load_cases, run_on_library
from mmhandoff.core import CheckedHandoff, Limits, PromptFormat, from_bytes, shapes, violations
from mmhandoff.core.rules import mrope
from mmhandoff.diagnostics.fitting import fit, suits
from mmhandoff.v1 import handoff_pb2
from tests.compat.rule_ids import rule_ids
from tests.conformance import kit
from tests.support.services import ROOT

DATA = json.loads(kit.PATH.read_text())
EVERY_CASE = DATA["cases"] + DATA["feature_cases"]


def case(name, model="mrope-timestamps"):
    """As a reader in another language sees it: JSON, and a protobuf message."""
    [found] = [each for each in EVERY_CASE if (each["name"], each["model"]) == (name, model)]
    return found, handoff_pb2.Handoff.FromString(base64.b64decode(found["handoff"]))


def failures():
    return {each.name for each in run_on_library() if each.status != "passed"}


def test_the_committed_cases_are_current():
    is_current = kit.PATH.read_text() == kit.text()
    assert is_current, "run `make snapshots`"


def test_every_rule_has_an_invalid_case():
    rules = set(rule_ids("proto/mmhandoff/core/rules"))
    assert len(rules) > 40
    alone = {each["rules"][0] for each in EVERY_CASE if len(each.get("rules", ())) == 1}
    assert alone == rules | {"wire.malformed"}


def test_the_library_passes_every_case():
    outcomes = list(run_on_library())
    assert len({(each.name, each.model) for each in outcomes}) == len(EVERY_CASE)
    assert [each for each in outcomes if each.status != "passed"] == []


def test_a_reader_that_knows_no_feature_finds_none_among_the_cases_that_it_reads():
    assert len(load_cases()) == len(DATA["cases"])
    for each in load_cases():
        if each.rules != ["wire.malformed"]:
            assert set(from_bytes(each.handoff).version.required_features) <= {"never-defined"}
    newer = {"modalities", "audio_pad_id", "frame_label", "uncuttable"}
    assert all(newer.isdisjoint(model["format"]) for model in DATA["models"].values())


def test_every_feature_has_valid_and_invalid_cases_and_a_valid_one_requires_all_that_it_lists():
    cases = [each for each in load_cases(with_features=True) if each.features]
    assert len(cases) == len(DATA["feature_cases"])
    for is_valid in (True, False):
        listed = {name for each in cases if is_valid != bool(each.rules) for name in each.features}
        assert listed == set(shapes.FEATURES)
    for each in (each for each in cases if not each.rules):
        assert list(from_bytes(each.handoff).version.required_features) == each.features


def test_the_uncuttable_image_may_be_cut_at_its_edges_and_nowhere_between():
    found, handoff = case("fault/uncuttable-run/image", "plain-uncuttable")
    assert list(handoff.token_ids) == [9, 3, 0, 0, 0, 0, 0, 0, 4, 9]
    assert [(each["start"], each["stop"]) for each in found["windows"]] == [(0, 8), (8, 10)]
    refused = found["refused_windows"]
    assert [(each["start"], each["stop"]) for each in refused[:2]] == [(0, 3), (3, 10)]
    assert {each["index"] for each in refused} == {3, 4, 5, 6, 7}
    assert all(each["nearest_cuts"] == [2, 8] for each in refused)


def test_a_library_that_cuts_anywhere_fails_just_the_uncuttable_cases(cuts_anywhere):
    assert failures() == {each["name"] for each in EVERY_CASE if "refused_windows" in each}
    assert "fault/uncuttable-run/image" in failures()


def test_a_library_that_knows_the_cuts_but_slices_through_them_fails(monkeypatch):
    window = CheckedHandoff.window

    def lenient(self, start, stop, **padding):
        return window(self, self.nearest_cuts(start)[0], self.nearest_cuts(stop)[1], **padding)

    monkeypatch.setattr(CheckedHandoff, "window", lenient)
    assert "fault/uncuttable-run/image" in failures()


def test_the_video_is_the_one_that_was_worked_out_by_hand():
    found, handoff = case("valid/video")
    first, second = (window["positions"] for window in found["windows"])
    assert [one + other for one, other in zip(first, second, strict=True)] == [
        [0, 1, 2, 3, 4, 4, 4, 4, 6, 7, 8, 9, 10, 10, 10, 10, 12, 13],
        [0, 1, 2, 3, 4, 4, 5, 5, 6, 7, 8, 9, 10, 10, 11, 11, 12, 13],
        [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9, 10, 11, 10, 11, 12, 13],
    ]
    assert (handoff.mrope.delta, found["next_position"]) == (-4, 14)


@pytest.mark.parametrize("variant", ["last-image", "another-follows"])
def test_the_chunk_boundary_case_begins_a_window_on_the_first_pad(variant):
    window = case(f"fault/chunk-boundary/{variant}")[0]["windows"][1]
    assert (window["start"], window["stop"]) == (2, 6)
    assert window["positions"] == [[2, 2, 2, 2], [2, 2, 3, 3], [2, 3, 2, 3]]


def test_the_deepstack_case_leaves_9_of_1657_tokens_and_pads_them_to_16():
    found, handoff = case("fault/deepstack-buffer")
    window = found["windows"][1]
    assert (len(handoff.token_ids), window["start"], window["stop"]) == (1657, 1648, 1657)
    last = struct.unpack("<6f", handoff.items[0].rows.inline_bytes.data[-24:])
    assert len(window["rows"]) == 3
    for level, rows in enumerate(window["rows"]):
        assert rows[3:] == [list(last[2 * level : 2 * level + 2])] + [[0, 0]] * 12


@pytest.mark.parametrize("variant", ["ids", "ids-and-runs", "everything"])
def test_the_rebuilt_prompt_is_158_tokens_short_and_first_differs_at_index_3(variant):
    sent = case("fault/rebuilt-prompt/as-encoded")[1].token_ids
    rebuilt = case(f"fault/rebuilt-prompt/{variant}")[1].token_ids
    assert len(sent) - len(rebuilt) == 158
    assert [one == other for one, other in zip(sent, rebuilt, strict=False)].index(False) == 3


def test_a_library_that_counts_positions_on_from_a_windows_start_fails(counts_on):
    assert "fault/chunk-boundary/last-image" in failures()


def test_a_library_that_does_not_pad_fails(monkeypatch):
    window = CheckedHandoff.window
    monkeypatch.setattr(CheckedHandoff, "window", lambda *given, pad_to: window(*given))
    assert "fault/deepstack-buffer" in failures()


def test_a_library_that_lacks_a_rule_fails_just_its_cases(monkeypatch):
    monkeypatch.setattr(mrope, "values", lambda handoff: iter(()))
    assert {name.split("/")[1] for name in failures()} == {
        "mrope.position_mismatch",
        "mrope.delta_mismatch",
    }


@pytest.mark.parametrize(
    ("dtype", "merge", "start", "end"),
    [("bfloat16", 2, (60,), (61,)), ("float16", 3, (2, 9), (2,)), ("float32", 4, (7,), (5, 6, 7))],
)
def test_a_fitted_case_breaks_the_same_rules_for_another_model(dtype, merge, start, end):
    for each in load_cases():
        if each.rules == ["wire.malformed"] or each.model == kit.ONE_PAD:
            continue
        markers = (True, start, end) if each.receiver.format.timestamps_in_prompt else ()
        model = replace(
            each.receiver,
            family="another",
            vision_digest="1",
            hidden_size=5,
            deepstack_levels=merge - 2,
            dtype=dtype,
            format=PromptFormat(70, 8, 69, merge, *markers),
        )
        fitted = fit(from_bytes(each.handoff), each.receiver, model)
        found = violations(fitted, model=model, limits=Limits())
        expected = [] if each.limits else list(each.rules)
        assert sorted({broken.rule for broken in found}) == expected, (each.name, each.model)


def test_a_fitted_feature_case_breaks_the_same_rules_for_another_model():
    for each in load_cases(with_features=True)[len(DATA["cases"]) :]:
        ours = each.receiver.format
        # A longer marker that a case has replaced would move what is found from a later label.
        start = (9,) if ours.frame_label == "after" else (2, 9)
        markers = {"group_start_ids": start, "group_end_ids": (2,)} if ours.group_end_ids else {}
        pads = {"image_pad_id": 8, "video_pad_id": 69 + ours.video_pad_id // 16, "audio_pad_id": 1}
        theirs = replace(ours, vocab_size=70, spatial_merge_size=3, **pads, **markers)
        model = replace(each.receiver, hidden_size=5, dtype="bfloat16", format=theirs)
        handoff = from_bytes(each.handoff)
        assert suits(handoff, each.receiver, model)
        found = violations(fit(handoff, each.receiver, model), model=model)
        expected = [] if each.limits else list(each.rules)
        assert sorted({broken.rule for broken in found}) == expected, (each.name, each.model)


def test_the_manuals_example_runs(capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/conformance.md").read_text(), re.S)
    exec(code, {})
    assert "fault/rebuilt-prompt/ids-and-runs mrope-timestamps" in capsys.readouterr().out
