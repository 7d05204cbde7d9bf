"""`mmhandoff conformance`, on our own prefill service and on receivers that are wrong."""

import asyncio
import json
import socket
import subprocess
from dataclasses import replace

import grpc
import pytest
from typer.testing import CliRunner

from mmhandoff.cli.main import app
from mmhandoff.core import Limits, PromptFormat, from_proto, violations
from tests.conformance.receivers import QWEN3_VL, Receiver, bounds_only, serving
from tests.support import certificates, services


def command(*flags):
    return CliRunner().invoke(app, ["conformance", *map(str, flags)], catch_exceptions=False)


def run(address, *flags):
    """The exit status, and for each status its cases' reasons by name."""
    done = command(f"--target={address}", "--json", *flags)
    report = json.loads(done.stdout)
    found = {"exit": done.exit_code}
    for status in ("passed", "failed", "skipped"):
        found[status] = {c["name"]: c["reason"] for c in report["cases"] if c["status"] == status}
        assert len(found[status]) == report[status]
    return found


async def run_on_ours(engine, *flags, **settings):
    async with services.prefill_here(engine, **settings) as address:
        return await asyncio.to_thread(run, address, *flags)


def run_on(receiver):
    with serving(receiver) as address:
        return run(address)


def skipped_once_fitted(found):
    return {name for name, reason in found["skipped"].items() if "other kinds" not in reason}


def by_the_rules(handoff):
    return next((each.rule for each in violations(from_proto(handoff))), None)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
async def test_our_service_passes_with_a_real_model(tiny, family):
    found = await run_on_ours(tiny(family).new_engine(prefix_cache_bytes=1 << 26))
    assert (found["exit"], found["failed"]) == (0, {})
    assert len(found["passed"]) > 65
    assert skipped_once_fitted(found) == {
        "invalid/wire.malformed",
        "invalid/limit.runs",
        "invalid/limit.tensor_bytes",
    }
    assert ("fault/rebuilt-prompt/everything" in found["passed"]) == (family == "qwen3_vl")


@pytest.mark.parametrize(
    ("family", "at_least", "among"),
    [
        ("gemma4", 110, "fault/uncuttable-run/video valid/audio valid/plain-pruning-gridless"),
        ("glm4v", 75, "valid/labelled-groups-that-keep-nothing invalid/markers.missing/end"),
        ("internvl", 90, "valid/gridless-video fault/rebuilt-prompt/everything"),
        ("qwen2_audio", 50, "valid/two-sounds invalid/rows.count_mismatch/too-few"),
        ("kimi_k25", 90, "valid/pad-past-the-vocabulary invalid/prompt.token_out_of_range"),
    ],
)
async def test_our_service_passes_with_a_model_that_needs_features(tiny, family, at_least, among):
    found = await run_on_ours(tiny(family).new_engine(prefix_cache_bytes=1 << 26))
    assert (found["exit"], found["failed"]) == (0, {})
    assert len(found["passed"]) >= at_least
    assert set(among.split()) <= found["passed"].keys()
    assert not any(found["passed"].values())  # none passed by being refused


async def test_an_engine_that_ends_a_chunk_inside_an_uncuttable_run_fails(tiny, cuts_anywhere):
    found = await run_on_ours(tiny("gemma3").new_engine(prefix_cache_bytes=1 << 26, chunk_tokens=8))
    assert (found["exit"], list(found["failed"])) == (1, ["fault/uncuttable-run/image"])
    assert "the first log-prob was" in found["failed"]["fault/uncuttable-run/image"]


async def test_our_engine_passes_with_chunks_that_would_end_inside_uncuttable_runs(tiny):
    found = await run_on_ours(tiny("gemma3").new_engine(prefix_cache_bytes=1 << 26, chunk_tokens=8))
    assert (found["exit"], found["passed"]["fault/uncuttable-run/image"]) == (0, "")


def lacking_features(check):
    receiver = Receiver(check)
    del receiver.info["features"]
    return receiver


def test_a_receiver_without_features_passes_by_refusing_the_valid_cases_that_require_them():
    def as_released(handoff):
        is_newer = handoff.version.required_features
        return "version.feature_unsupported" if is_newer else by_the_rules(handoff)

    found, ours = run_on(lacking_features(as_released)), run_on(Receiver(by_the_rules))
    assert found["failed"].keys() == ours["failed"].keys()  # neither compares models
    assert all("model.mismatch" in name for name in found["failed"])
    assert "lacks 'audio', 'gridless'" in found["passed"]["valid/audio"]
    assert "lacks" in found["passed"]["fault/uncuttable-run/image"]
    assert found["skipped"]["invalid/model.label_unsupported"] == "the service lacks 'frame_labels'"


def test_a_receiver_that_ignores_features_which_it_does_not_declare_fails():
    found = run_on(lacking_features(lambda handoff: None))
    assert found["failed"]["fault/uncuttable-run/image"].endswith(
        "Check accepted it, but must refuse it as version.feature_unsupported"
    )


def test_refusing_features_does_not_make_up_for_fitting_no_valid_case():
    receiver = lacking_features(lambda handoff: "version.feature_unsupported")
    receiver.info["limits"] = {"max_prompt_tokens": 1}
    with serving(receiver) as address:
        assert "conformance.target_unusable" in command(f"--target={address}").stderr


async def test_our_service_passes_with_plain_positions_and_every_limit_in_reach(rig):
    limits = Limits(max_prompt_tokens=100, max_items=9, max_runs=4, max_tensor_bytes=3 << 10)
    found = await run_on_ours(rig.engine, limits=limits)
    assert (found["exit"], found["failed"]) == (0, {})
    assert {"invalid/limit.runs", "invalid/limit.tensor_bytes"} <= found["passed"].keys()
    assert found["skipped"]["invalid/limit.items"] == "max_runs would be passed before max_items"
    assert "limit.tensor_bytes" in found["skipped"]["valid/video"]
    assert "mrope-timestamps" in found["skipped"]["invalid/mrope.missing"]


async def test_our_service_passes_with_one_pad_id_and_markers_of_two_tokens(rig):
    like_smolvlm = PromptFormat(256, 200, 200, 4, True, (3, 201), (3,))
    rig.engine.model = replace(rig.engine.model, format=like_smolvlm)
    found = await run_on_ours(rig.engine, limits=Limits(max_prompt_tokens=4000))
    assert (found["exit"], found["failed"]) == (0, {})
    assert {"valid/items-share-a-pad-id", "invalid/markers.missing/end"} <= found["passed"].keys()
    assert "fault/rebuilt-prompt/everything" in found["passed"]
    assert found["skipped"]["invalid/runs.not_pad/other-pad"] == "for this model it is valid"


async def test_an_engine_that_loses_its_place_after_a_prefix_hit_fails(qwen, counts_on):
    found = await run_on_ours(qwen.new_engine(prefix_cache_bytes=1 << 26))
    assert found["exit"] == 1
    assert "with other rows" in found["failed"]["fault/chunk-boundary/last-image"]
    assert all(name.startswith("fault/") for name in found["failed"])


def test_a_receiver_that_checks_only_bounds_fails():
    found = run_on(Receiver(bounds_only))
    assert found["exit"] == 1
    assert found["failed"]["fault/rebuilt-prompt/ids-and-runs"] == (
        "Check accepted it, but must refuse it as mrope.length_mismatch"
    )
    assert {name for name in found["passed"] if name.startswith("invalid/")} == {
        "invalid/mrope.length_mismatch/too-short",
        "invalid/rows.count_mismatch/too-few",
        "invalid/runs.out_of_bounds",
    }
    assert not any(name.startswith("valid/") for name in found["failed"])


def test_a_receiver_that_refuses_everything_passes_only_the_rule_that_it_names():
    found = run_on(Receiver(lambda handoff: "model.mismatch"))
    assert {name.split("/")[1] for name in found["passed"]} == {"model.mismatch"}
    assert found["failed"]["valid/text"].startswith("it is valid, but the service said model.")
    assert "as runs.empty, but said model.mismatch" in found["failed"]["invalid/runs.empty/no-run"]


def test_a_receiver_whose_dry_run_alone_is_strict_fails():
    found = run_on(Receiver(by_the_rules, bounds_only))
    assert found["failed"]["invalid/mrope.delta_missing"].startswith("Generate accepted it")
    assert found["skipped"]["invalid/limit.items"] == "the service declares no max_items"


def test_a_receiver_that_fails_after_a_prefix_hit_fails_the_deepstack_case():
    salts = []

    def until_a_hit(handoff):
        salts.append(handoff.cache_salt)
        return "engine.failed" if salts.count(handoff.cache_salt) > 1 else by_the_rules(handoff)

    found = run_on(Receiver(by_the_rules, until_a_hit))
    assert "engine.failed" in found["failed"]["fault/deepstack-buffer"]
    assert "valid/video" in found["passed"]


def test_a_receiver_that_gives_the_wrong_code_or_runs_another_prompt_fails():
    receiver = Receiver(by_the_rules)
    receiver.code = grpc.StatusCode.INTERNAL
    receiver.prompt_of = lambda handoff: [token for token in handoff.token_ids if token != 8]
    failed = run_on(receiver)["failed"]
    assert failed["invalid/prompt.empty"].endswith("as INTERNAL, not FAILED_PRECONDITION")
    assert failed["fault/rebuilt-prompt/as-encoded"].endswith("64 tokens, but was sent 184")


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"model": QWEN3_VL | {"position_scheme": "spiral"}}, "'spiral'"),
        ({"model": QWEN3_VL | {"hidden_size": 1 << 30}}, "wide"),
        ({"limits": {"max_prompt_tokens": 1}}, "limit.prompt_tokens"),
    ],
)
def test_a_service_that_no_valid_case_fits_is_an_error_and_not_a_pass(declared, cause):
    receiver = Receiver(by_the_rules)
    receiver.info |= declared
    with serving(receiver) as address:
        done = command(f"--target={address}")
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "conformance.target_unusable" in done.stderr
    assert cause in done.stderr


def test_a_target_that_cannot_be_reached_is_an_error():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = command(f"--target=127.0.0.1:{unheard.getsockname()[1]}", "--json")
    assert (done.exit_code, json.loads(done.stdout)["error"]["rule"]) == (2, "rpc.unavailable")


async def test_a_target_is_reached_by_mutual_tls_and_with_a_token(rig, tmp_path):
    own = certificates.issue(tmp_path, "own")
    flags = [f"--tls-ca={own.ca}", f"--tls-cert={own.cert}", f"--tls-key={own.key}"]
    settings = {"tls_cert": own.cert, "tls_key": own.key, "tls_client_ca": own.ca}
    (tokens := tmp_path / "tokens").write_text("secret\n")
    settings |= {"token_file": tokens, "limits": Limits(max_prompt_tokens=99)}
    async with services.prefill_here(rig.engine, **settings) as address:
        found = await asyncio.to_thread(run, address, *flags, f"--token-file={tokens}")
        stranger = await asyncio.to_thread(command, f"--target={address}", *flags)
    assert found["exit"] == 0
    assert stranger.exit_code == 2
    assert "auth.token" in stranger.stderr
    assert "go with --target" in command(*flags).stderr


def test_a_person_is_shown_what_was_skipped_and_what_failed_and_the_totals():
    with serving(Receiver(bounds_only)) as address:
        *lines, totals = command(f"--target={address}").stdout.splitlines()
    statuses = [line.split()[0] for line in lines]
    assert totals.startswith(f"{address}: ")
    assert totals.endswith(
        f"{statuses.count('failed')} failed, {statuses.count('skipped')} skipped"
    )
    assert "failed  invalid/prompt.empty: Check" in "\n".join(lines)


def test_without_a_target_it_runs_on_this_library():
    done = subprocess.run([services.MMHANDOFF, "conformance"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("this library: ")
    assert done.stdout.endswith(" passed, 0 failed, 0 skipped\n")
