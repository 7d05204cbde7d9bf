import math
import os
import random
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import typer
from google.protobuf import json_format
from PIL import Image
from tokenizers import Tokenizer

from mmhandoff import core
from mmhandoff.cli.diff import diff
from mmhandoff.cli.inspect import inspect as inspect_command
from mmhandoff.client import save
from mmhandoff.core import Lease, Span, rules
from mmhandoff.diagnostics import plot
from mmhandoff.diagnostics.files import read_handoff
from mmhandoff.diagnostics.prompt import prompt_of
from tests.support.fuzzing import mutations
from tests.support.layouts import Movie, Picture, edit, model, with_positions, write
from tests.tools.command import mmhandoff

GOOD = write(1, Movie(), 1, Picture(), 1)
SECRET = "c2VjcmV0LWxlYXNl"
LEASED = replace(edit(GOOD, "items.0.rows.source", Lease(SECRET, "127.0.0.1:1")), cache_salt=SECRET)


def test_it_shows_the_items_the_sizes_and_a_letter_for_each_token(put):
    done = mmhandoff("inspect", put(GOOD))
    assert done.status == 0
    for fact in (
        "25 tokens: 3 text, 4 timestamp, 6 marker, 4 image pad, 8 video pad",
        "0 .tt|VVVV|tt|VVVV|.|IIII|.",
        "Item 0: video, grid [2, 4, 4], 2 runs of 4",
        "float32 [8, 6], 192 bytes, inline",
        "runs [4,8) [12,16) seconds 0.5 1.5",
        "delta -6",
        "Valid: no rule is broken",
    ):
        assert fact in done.words


def test_every_stored_form_gives_the_same_record(put, tmp_path):
    save(GOOD, saved := tmp_path / "saved")
    as_grpcurl_prints = {"handoff": json_format.MessageToDict(core.to_proto(GOOD))}
    files = [saved, *map(put, [GOOD, core.to_msgpack(GOOD), core.to_json(GOOD), as_grpcurl_prints])]
    records = [mmhandoff("inspect", file, "--json").json for file in files]
    assert [(each.pop("form"), each.pop("file"))[0] for each in records] == [
        *("saved file", "protobuf", "msgpack envelope", "JSON envelope", "protobuf JSON")
    ]
    assert records == [records[0]] * 5
    assert records[0]["valid"] is True
    assert records[0]["items"][0]["runs"] == [[4, 4], [12, 4]]
    for file in files:  # cut short anywhere, none of them passes
        data = file.read_bytes()
        for size in (1, 9, len(data) // 2, len(data) - 2):
            assert mmhandoff("inspect", put(data[:size])).status in (1, 2)


def test_it_reports_the_faults_of_every_stage_where_a_receiver_stops_at_the_first(put):
    broken = edit(GOOD, "model.vision_digest", "")
    broken = edit(broken, "items.1.content_key", b"")
    broken = edit(broken, "items.0.groups.1.timestamp", math.nan)
    broken = with_positions(broken, lambda positions: positions.__setitem__((2, 21), 0))
    assert [each.rule for each in core.violations(broken)] == ["model.incomplete"]
    done = mmhandoff("inspect", put(broken), "--json")
    assert (done.status, done.json["valid"], done.json["not_checked"]) == (1, False, {})
    assert [each["rule"] for each in done.json["violations"]] == [
        *("model.incomplete", "item.key_missing", "timestamps.not_finite"),
        "mrope.position_mismatch",
    ]
    assert "|II!I|" in mmhandoff("inspect", put(broken)).out


def test_a_rule_that_cannot_run_is_named_with_the_fault_in_its_way(put):
    ids = [token for index, token in enumerate(GOOD.token_ids) if index not in (1, 2, 8, 9, 10, 11)]
    done = mmhandoff("inspect", put(replace(GOOD, token_ids=ids)))
    for rule in ("mrope.length_mismatch", "runs.out_of_bounds", "timestamps.tokens_missing"):
        assert rule in done.words
    assert "not checked the values of positions, because of mrope.length_mismatch" in done.words


@pytest.mark.parametrize(
    "sample",
    [
        LEASED,
        write(1, Movie(3, kept=[True] * 4 + [False] * 4 + [False, True] * 2), 1),
        write(1, Movie(stride=3), Picture(tiles=2), 1, identity=model("plain", framed=False)),
    ],
)
def test_a_damaged_handoff_is_shown_or_refused_and_agrees_with_the_core(sample, put, capsys):
    good, statuses = put(sample), set()
    for number, data in enumerate(mutations(core.to_bytes(sample), 250, random.Random(0))):
        path = put(data)
        status = exit_status(inspect_command, path, as_json=number % 4 > 0)
        assert exit_status(diff, good, path, as_json=True) in ((2,) if status == 2 else (0, 1))
        if status < 2:
            handoff = read_handoff(path)
            found, _ = rules.every_violation(handoff)
            assert set(core.violations(handoff)) <= set(found)
            assert bool(core.violations(handoff)) == bool(status)
        statuses.add(status)
    assert statuses == {0, 1, 2}
    assert "\x1b" not in capsys.readouterr().out


def exit_status(command, *files, **options):
    try:
        command(*files, **options)
    except typer.Exit as end:
        return end.exit_code
    return 0


def test_a_lease_id_and_a_salt_are_never_printed(put):
    message = json_format.MessageToDict(core.to_proto(LEASED))
    message["items"][0]["rows"]["lease"]["expiresAt"] = SECRET
    broken = edit(LEASED, "items.0.rows.source.address", "")
    for file in map(put, [LEASED, broken, message, core.to_bytes(LEASED)[:-9]]):
        for words in (["inspect", file], ["diff", put(GOOD), file]):
            for flags in ([], ["--json"]):
                assert SECRET not in mmhandoff(*words, *flags, columns=500).words
    assert "leased from 127.0.0.1:1" in mmhandoff("inspect", put(LEASED)).words


def test_hostile_names_and_sizes_reach_neither_the_terminal_nor_the_memory(put, tmp_path):
    hostile = edit(GOOD, "model.family", "\x1b]0;owned\x07[bold]$\\frac$" + "x" * 100_000)
    hostile = edit(hostile, "items.0.modality", "\x1b[2J")
    hostile = edit(hostile, "items.0.runs", (Span(2**32 - 1, 2**32 - 1),) * 5000)
    hostile = edit(hostile, "items.1.rows.shape", (2**64 - 1, 2**64 - 1))
    hostile = edit(hostile, "items.0.groups.0.timestamp", math.inf)
    done = mmhandoff("inspect", put(hostile), "--plot", tmp_path / "plot.png")
    assert done.status == 1
    assert "\x1b" not in done.out
    assert "and 4,997 more" in done.out
    assert len(done.out.splitlines()) < 100


@pytest.mark.parametrize("columns", [24, 40, 200])
def test_the_strip_wraps_to_the_terminal_and_loses_no_token(put, columns):
    handoff = write(40, Movie(3, 5, 7), 2, Picture(), 9)
    out = mmhandoff("inspect", put(handoff), columns=columns).out
    cursor = 0
    for index, letters in re.findall(r"^ +(\d+)  ([.t|VI]\S*)$", out, re.MULTILINE):
        assert int(index) == cursor
        assert len(letters) + 7 <= columns
        cursor += sum(int(count or 1) for count in re.findall(r"[.t|VI](?:\*(\d+))?", letters))
    assert cursor == len(handoff.token_ids)
    assert out.isascii()


def test_a_dump_that_lacks_a_timestamp_fails(put, qwen):
    tokenizer = Tokenizer.from_file(str(qwen.folder / "tokenizer.json"))
    run = "<|vision_start|>" + "<|video_pad|>" * 4 + "<|vision_end|>"

    def inspected(*stamps, **keys):
        ids = tokenizer.encode("Look:" + "".join(each + run for each in stamps)).ids
        done = mmhandoff("inspect", put({"input_ids": ids} | keys), "--model", qwen.folder)
        return done.status, done.words

    whole = "<0.5 seconds>", "<1.5 seconds>", "<2.5 seconds>"
    assert inspected(*whole, timestamps=[0.5, 1.5, 2.5])[0] == 0
    for lacking in range(3):
        status, words = inspected(*whole[:lacking], "", *whole[lacking + 1 :])
        assert (status, words.count("has no timestamp before it"), words.count("!!!!")) == (1, 1, 1)
    status, words = inspected(*whole, timestamps=[0.5, 2.5])
    assert (status, "lists 2 timestamps but its prompt spells 3" in words) == (1, True)


def test_a_dump_is_shown_but_never_called_valid(put):
    dump = {"input_ids": [9, 9], "positions": [[0, 1]] * 3}
    done = mmhandoff("inspect", put(dump), "--json")
    assert (done.status, done.json["valid"]) == (0, None)
    done = mmhandoff("inspect", put(dump | {"input_ids": [9]}))
    assert done.status == 1
    assert "mrope.length_mismatch" in done.out


def test_the_plot_holds_every_position_and_marks_the_wrong_ones(put, tmp_path):
    handoff = write(3, Movie(4, 6, 8), 5)
    prompt = prompt_of(handoff)
    is_wrong = np.arange(len(prompt.ids)) == 150
    axes = plot.picture(prompt, is_wrong, []).axes
    whole, close = axes[2::2], axes[3::2]
    for panel, axis in zip(whole, handoff.mrope.positions.array(), strict=True):
        assert panel.collections[0].get_offsets()[:, 1].tolist() == axis.tolist()
    for panel in close:
        low, high = panel.get_ylim()
        assert all(low < value < high for value in panel.collections[0].get_offsets()[:, 1])
    dots = close[0].collections[0]
    red = [tuple(colour) == plot.to_rgba(plot._RED) for colour in dots.get_facecolors()]
    assert dots.get_offsets()[red, 0].tolist() == [150]

    assert mmhandoff("inspect", put(handoff), "--plot", out := tmp_path / "a.png").status == 0
    assert Image.open(out).size == (1560, 858)
    for name in ("a.txt", "missing/a.png"):
        done = mmhandoff("inspect", put(GOOD), "--plot", tmp_path / name)
        assert done.status == 2
        assert done.err.startswith("mmhandoff: file.unwritable")


def test_the_base_install_inspects_and_compares_and_names_the_extra_for_more(put):
    absent = "torch transformers tokenizers matplotlib huggingface_hub av PIL aiohttp"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from mmhandoff.cli.main import main; main()"
    )

    def run(*words):
        environment = os.environ | {"PYTHONIOENCODING": "ascii"}
        command = [sys.executable, "-c", code, *words]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    file = put(edit(GOOD, "model.name", "modèle"))
    assert "mod\\xe8le" in run("inspect", file).stdout
    assert run("diff", file, file).returncode == 0
    for words, extra in [
        (["inspect", file, f"--plot={file}.png"], "plot"),
        (["diff", file, file, "--model=m"], "server"),
        (["check"], "transformers"),
    ]:
        done = run(*words)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert done.stderr.endswith(f"install mmhandoff[{extra}]\n")
