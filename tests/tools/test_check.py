import socket
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mmhandoff.core import check
from mmhandoff.diagnostics import primers
from tests.media import clips
from tests.support import layouts, services
from tests.support.chats import noise
from tests.support.layouts import Movie, Picture
from tests.tools import faulty
from tests.tools.command import addresses, mmhandoff
from tests.tools.served import case, cases, tools_for

WHOLE, CONTROL = "the prompt as it is", "control: wrong rows show"
CUTS = {"chunk cut at first pad", "chunk cut inside a run", "chunk cut after last pad"}


@pytest.fixture
def checked(qwen, files):
    """Runs `check` on services in this process, of which it knows only the addresses."""

    async def run(*flags, model=qwen, **settings):
        if not {"--video", "--image"} & set(flags):
            flags = (*flags, "--video", files.clip(0, 192, 128), "--num-frames=4")
        async with tools_for(model, **settings) as tools:
            return await tools.check(*flags)

    return run


def test_running_services_pass_on_the_sample_clip_and_the_table_says_what_ran(qwen, qwen_services):
    done = mmhandoff("check", "--model", qwen.folder, *addresses(qwen_services))
    assert done.status == 0, done.out
    assert "float32, chunks of 16" in done.words
    assert "chunk cut at first pad 16 same same same" in done.words
    assert done.out.splitlines()[-1] == "Passed: 10 passed; log-probs may differ by 1.0e-04"


async def test_the_cuts_and_hits_that_it_reports_are_those_that_the_engine_made(checked, files):
    began = []  # for each window: its start, the token before it and its own, and if it is a hit

    def watched(engine):
        def generate(prompt, rows, sampling):
            ids, first = prompt.handoff.token_ids, []
            pads = prompt.handoff.model.format.pad_ids.values()

            def window(start, stop):
                first.append(start)
                began.append((start, ids[start - 1] in pads, ids[start] in pads, start == first[0]))
                return prompt.window(start, stop)

            return engine.generate(faulty.Proxy(prompt, window=window), rows, sampling)

        return faulty.Proxy(engine, generate=generate)

    media = "--image", files.picture(), "--video", files.clip(0, 192, 128), "--num-frames=4"
    record = (await checked("--json", *media, spoil=watched, chunk_tokens=23)).json
    assert (record["verdict"], record["notes"]) == ("passed", [])
    for name, *seen in [
        ("chunk cut at first pad", False, True, False),
        ("chunk cut inside a run", True, True, False),
        ("chunk cut after last pad", True, False, False),
        ("prefix hit to first pad", False, True, True),
        ("prefix hit into a run", True, True, True),
        ("prefix hit to last frame", False, False, True),
        ("prefix hit past media", False, False, True),
    ]:
        assert (case(record, name)["index"], *seen) in began, name


async def test_a_rebuilt_prompt_fails_wherever_it_is_cut(checked):
    done = await checked("--json", kind=faulty.RebuildsThePrompt, prefix_cache_bytes=0)
    assert (done.status, done.json["verdict"]) == (1, "failed")
    assert cases(done.json, "failed") == {WHOLE, *CUTS}
    assert case(done.json, WHOLE)["logprob_gap"] > 1e-2


def test_a_third_partys_engine_that_slips_at_a_cut_fails_only_there(
    qwen, files, tmp_path, monkeypatch
):
    (tokens := tmp_path / "tokens").write_text("for the deployed services")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment = {
            "PYTHONPATH": f"{faulty.install(tmp_path)}:{services.ROOT}",
            "OMP_NUM_THREADS": "1",
            "MMHANDOFF_TOKEN_FILE": str(tokens),
            "MMHANDOFF_METRICS_LISTEN": f"127.0.0.1:{taken.getsockname()[1]}",
        }
        flags = ["--model", qwen.folder, "--engine=searching", "--device=cpu", "--json"]
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        done = mmhandoff("check", *flags, "--video", files.clip(), "--num-frames=4")
    assert done.status == 1, done.err
    record = done.json
    assert (record["engine"], record["chunk_tokens"]) == ("searching", 64)
    assert cases(record, "failed") == {
        *("chunk cut at first pad", "prefix hit to first pad", "prefix of other media")
    }


@pytest.mark.parametrize("kind", [faulty.SharesADeepstackBuffer, faulty.OverrunsADeepstackBuffer])
async def test_a_shared_deepstack_buffer_fails_only_after_a_hit_past_the_media(checked, kind):
    done = await checked("--json", kind=kind)
    assert done.status == 1
    assert cases(done.json, "failed") == {"prefix hit past media"}
    notes = case(done.json, "prefix hit past media")["notes"]
    assert [note.split(":")[0] for note in notes] == ["internal.failure"] * (
        kind is faulty.OverrunsADeepstackBuffer
    )


async def test_an_encoder_that_keeps_the_rules_but_writes_another_time_is_named(checked, qwen):
    def lay_out(turns):
        handoff = qwen.encoder.lay_out(turns)
        digit = handoff.items[0].groups[1].timestamp_tokens.offset + 1
        return layouts.edit(handoff, f"token_ids.{digit}", lambda token: token + 1)

    done = await checked(encoder=faulty.Proxy(qwen.encoder, lay_out=lay_out))
    assert done.status == 1
    assert "the prompt as it is WRONG same same" in done.words
    assert "1 token missing; 1 token extra, of which 1 is a timestamp token" in done.words


async def test_what_a_service_does_not_allow_is_reported_as_not_exercised(checked):
    def silent(engine):
        return faulty.Proxy(engine, chunk_tokens=None)

    done = await checked(spoil=silent, prefix_cache_bytes=0)
    assert done.status == 0
    assert "does not state its chunk size; give it as --chunk-tokens" in done.words
    assert "the service reuses no prefixes" in done.words
    assert "Passed: 2 passed, 8 not exercised" in done.words
    told = await checked("--json", "--chunk-tokens=64", spoil=silent, prefix_cache_bytes=0)
    assert cases(told.json, "passed") == {WHOLE, *CUTS, CONTROL}


async def test_a_cache_of_whole_blocks_is_also_hit_inside_a_run(checked):
    record = (await checked("--json", kind=faulty.HitsWholeBlocks)).json
    assert record["verdict"] == "passed"
    hits = [each for each in record["cases"] if each["case"].startswith("prefix hit")]
    assert [(each["result"], each["index"] % 16) for each in hits] == [("passed", 0)] * 4


async def test_a_tolerance_that_would_hide_wrong_rows_is_inconclusive(checked):
    done = await checked("--json", "--tolerance=50", prefix_cache_bytes=0)
    assert (done.status, done.json["verdict"]) == (2, "inconclusive")


async def test_the_reference_and_the_tolerance_follow_the_services_dtype(checked, qwen):
    encoder = qwen.new_encoder(dtype="float16")
    record = (await checked("--json", encoder=encoder, dtype="float16")).json
    assert (record["verdict"], record["dtype"]) == ("passed", "float16")
    assert 1e-4 < max(each["logprob_gap"] for each in record["cases"][:-1]) < record["tolerance"]


async def test_files_that_transformers_misreads_are_no_false_alarm(checked, tiny, tmp_path):
    pixels = np.dstack([noise(0, 64, 96), noise(1, 64, 96)[..., 0]])
    Image.fromarray(pixels).save(picture := tmp_path / "see-through.png")
    (clip := tmp_path / "no-count.mkv").write_bytes(clips.encode("matroska", size=(96, 64)))
    flags = "--json", "--image", picture, "--video", clip, "--fps=2"
    record = (await checked(*flags, model=tiny("qwen2_5_vl"))).json
    assert (record["verdict"], cases(record, "not exercised")) == ("passed", set())
    assert [note.split(",")[0] for note in record["notes"]] == [
        "transformers gets other pixels from image 0",
        "transformers cannot read video 0",
    ]


def test_it_does_not_begin_without_what_it_needs(tiny, qwen, qwen_services):
    running = addresses(qwen_services)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = f"--prefill=127.0.0.1:{closed.getsockname()[1]}"
        for flags, phrase in [
            (running, "give --model"),
            (["--model", qwen.folder, running[0], absent], "cannot be reached"),
            (["--model", qwen.folder, *running, "--chunk-tokens=7"], "--chunk-tokens 16"),
            (["--model", qwen.folder, *running, "--dtype=float16"], "--dtype cannot change"),
            (["--model", tiny("qwen2_5_vl").folder, *running], "prefill serves a qwen3_vl"),
            (["--video", "missing.mp4"], "cannot read 'missing.mp4'"),
        ]:
            done = mmhandoff("check", *flags)
            assert (done.status, done.out) == (2, ""), phrase
            assert phrase in done.words


@pytest.mark.parametrize(("scheme", "framed"), [("mrope", True), ("mrope", False), ("plain", True)])
@pytest.mark.parametrize("part", [Picture(4, 3), Movie(2, 4, 3)])
def test_a_primer_is_valid_and_shares_cache_keys_up_to_a_point_inside_a_run(scheme, framed, part):
    real = layouts.write(2, part, 3, identity=layouts.model(scheme, framed))
    run = real.items[0].runs[0]

    def shared(primer):
        pairs = zip(check(real).block_keys(1), check(primer).block_keys(1), strict=False)
        return sum(ours == theirs for ours, theirs in pairs)

    assert run.offset < shared(primers.inside_a_run(real)) < run.stop
    assert shared(primers.before_the_media(real)) == run.offset
    assert shared(replace(real, cache_salt="another")) == 0
