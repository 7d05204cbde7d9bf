import codecs
import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

from mmhandoff.client import Frames
from mmhandoff.core import Grid, Lease, TensorHandle
from mmhandoff.diagnostics.dump import DELTA, LOOSE_IDS, POSITIONS
from mmhandoff.diagnostics.dump import IDS as IDS_KEYS
from tests.server.test_rebuilt_prompt import INDICES, QUESTION, SIZE
from tests.support import services, tiny_models
from tests.support.chats import ask
from tests.support.layouts import (
    TEXT,
    TIME,
    Movie,
    Picture,
    edit,
    model,
    rows_of,
    with_positions,
    write,
)
from tests.tools.command import mmhandoff

# x t t S V V V V E t t S V V V V E x S I I I I E x
GOOD = write(1, Movie(), 1, Picture(), 1)
IDS, AXES = list(GOOD.token_ids), GOOD.mrope.positions.array().tolist()
VERDICT = (
    "first difference at index 3; "
    "158 tokens missing, of which 120 are timestamp tokens and 38 are markers"
)


@pytest.mark.slow
async def test_the_rebuilt_prompt_gets_its_verdict_at_the_real_size(qwen, tmp_path, put):
    folder = tiny_models.build(tmp_path / "model", vocabulary=tiny_models.qwen_vocabulary)
    frames = Frames(
        np.zeros((40, 720, 1280, 3), np.uint8), indices=INDICES, fps=24, total_frames=240
    )
    request = ask({"type": "video", "video": frames}, QUESTION, mm_processor_kwargs={"size": SIZE})
    async with (
        services.here(qwen.new_encoder(folder=folder)) as client,
        await client.encode(request, early=True) as handoff,
    ):
        real = put(handoff)
    # The faulty receiver writes one run of pads, and keeps the encoder's positions.
    pads = f"<|vision_start|>{'<|video_pad|>' * 11_880}<|vision_end|>"
    text = f"<|im_start|>user\n{pads}{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    rebuilt = put({"input_ids": ids, "positions": handoff.mrope.positions.array().tolist()})

    done = mmhandoff("diff", real, rebuilt)
    assert (done.status, done.out.splitlines()[0]) == (1, VERDICT)
    assert "B's positions cover 12,069 tokens but its prompt has 11,911" in done.words
    assert "A has 20 runs and B has 1" in done.words
    assert handoff.leases[0].id not in done.out
    assert mmhandoff("diff", rebuilt, real).out.startswith(VERDICT.replace("missing", "extra"))

    # Someone with no handoff at all: two dumps, and the tokenizer.
    dumps = put(handoff.token_ids), rebuilt
    assert mmhandoff("diff", *dumps).out.startswith(VERDICT.split(",")[0] + "\n")
    record = mmhandoff("diff", *dumps, "--model", folder, "--json").json
    assert (record["verdict"], record["index"]) == (VERDICT, 3)
    assert record["a"]["context"]["before"] == "<|im_start|>user\n"
    assert record["a"]["context"]["after"].startswith(
        "<0.1 seconds><|vision_start|><|video_pad|>*594"
    )
    assert record["b"]["context"]["after"].startswith("<|vision_start|><|video_pad|>*11880")

    shown = mmhandoff("inspect", real, "--plot", tmp_path / "big.png")
    assert "12,069 tokens: 29 text, 120 timestamp, 40 marker, 11,880 video pad" in shown.words
    assert shown.out.count("V*594") == 20


def as_text(positions):
    positions[:, 19:23] = positions[0, 19] + np.arange(4)


def nudged(row, column, by):
    rows = rows_of(0, 8)
    rows[row, column] += by
    return edit(GOOD, "items.0.rows", TensorHandle.inline(rows))


@pytest.mark.parametrize(
    ("other", "aspect", "verdict"),
    [
        (
            edit(GOOD, "token_ids.10", 7),
            "tokens",
            "first difference at index 10; 1 token missing, of which 1 is a timestamp token; "
            "1 token extra, of which 1 is a timestamp token",
        ),
        (IDS[:-1], "tokens", "first difference at index 24; 1 token missing"),
        (
            IDS[:5] + IDS[7:18] + IDS[19:],
            "tokens",
            "first difference at index 6; 3 tokens missing, of which 1 is a marker and 2 are pads",
        ),
        (
            [IDS[1], IDS[0], *IDS[2:]],
            "tokens",
            "first difference at index 0; the same tokens come in another order",
        ),
        (
            edit(GOOD, "items.0.runs.1.length", 3),
            "runs",
            "run 1 is [12, 16) in A and [12, 15) in B",
        ),
        (
            edit(GOOD, "items.0.groups.1.timestamp", 1.25),
            "timestamps",
            "timestamp 1 of video 0 is 1.5 s in A and 1.25 s in B",
        ),
        (
            with_positions(GOOD, as_text),
            "positions",
            "token 20 has position [15, 15, 16] in A and [16, 16, 16] in B; "
            "positions differ at 3 tokens, the last at index 22",
        ),
        ({"ids": IDS, "rope_deltas": [[0]]}, "delta", "the delta is -6 in A and 0 in B"),
        (
            edit(GOOD, "model.vision_digest", "new"),
            "model",
            "the model's vision_digest is 'v' in A and 'new' in B",
        ),
        (
            edit(GOOD, "items.1.grid", Grid(1, 2, 8)),
            "grids",
            "item 1 is image [1, 4, 4] in A and image [1, 2, 8] in B",
        ),
        (
            nudged(5, 4, 0.5),
            "rows",
            "row 5 of item 0 differs at token 13, first on deepstack level 1; "
            "rows that differ: 1 of 8, by up to 0.5",
        ),
        (
            nudged(0, 1, np.nan),
            "rows",
            "row 0 of item 0 differs at token 4, first on the main level; "
            "rows that differ: 1 of 8, by up to inf",
        ),
    ],
)
def test_the_first_difference_is_named(put, other, aspect, verdict):
    done = mmhandoff("diff", put(GOOD), put(other), "--json")
    assert (done.status, done.json["same"], done.json["verdict"]) == (1, False, verdict)
    assert done.json[aspect]["status"] == "differs"
    assert mmhandoff("diff", put(GOOD), put(other), columns=30).out.splitlines()[0] == verdict


def test_text_that_shares_an_id_with_a_timestamp_is_not_called_one(put):
    ours = edit(edit(GOOD, "token_ids.17", TIME), "token_ids.0", 7)
    record = mmhandoff("diff", put(ours), put(IDS[:17] + IDS[18:]), "--json").json
    assert record["verdict"] == "first difference at index 0; 2 tokens missing; 1 token extra"


def test_what_was_not_compared_is_never_called_the_same(put):
    leased = edit(GOOD, "items.1.rows.source", Lease("secret", "127.0.0.1:1"))
    done = mmhandoff("diff", put(GOOD), put(leased), "--json")
    assert (done.status, done.json["rows"]["status"]) == (0, "not compared")
    done = mmhandoff("diff", put(GOOD), put({"ids": IDS, "mrope_pos": AXES}))
    assert done.out.startswith("no difference in tokens, runs\n")
    assert "not read: mrope_pos" in done.words


def test_rows_may_be_given_a_tolerance(put):
    sides = put(GOOD), put(nudged(5, 4, 0.5))
    assert "12 rows, to within 0.5" in mmhandoff("diff", *sides, "--tolerance=0.5").words
    assert mmhandoff("diff", *sides, "--tolerance=0.4").status == 1


def test_plain_positions_are_compared_with_a_dumps_single_axis(put):
    plain = write(1, Picture(), 1, identity=model("plain"))
    for first, status in [(0, 0), (1, 1)]:
        dump = {"input_ids": plain.token_ids, "position_ids": [list(range(first, first + 8))]}
        assert mmhandoff("diff", put(plain), put(dump)).status == status


@pytest.mark.parametrize(
    "dump",
    [
        {"prompt_token_ids": IDS, "token_ids": [5], "positions": AXES, "finish_reason": "stop"},
        {"input_ids": [IDS], "position_ids": [[axis] for axis in AXES], "rope_deltas": [[-6]]},
        {"input_ids": [IDS], "position_ids": [[list(range(25))], *([axis] for axis in AXES)]},
        {"token_ids": IDS, "mrope_positions": np.transpose(AXES).tolist()},
        {"promptTokenIds": IDS, "mropePositions": np.array(AXES, float).tolist()},
        {"count": 25, "tokens": IDS, "positions": [AXES], "timestamps": [0.5, 1.5]},
        {"origin_input_ids": IDS, "mm_inputs": {"mrope_positions": AXES}},
        {"choices": [{"prompt_token_ids": IDS, "delta": {"role": "x"}}], "positions": AXES},
        [{"input_ids": IDS, "prompt_token_ids": IDS, "positions": AXES}],
        json.dumps({"ids": IDS, "positions": AXES}, indent=1).encode("utf-16"),
        codecs.BOM_UTF8 + json.dumps({"ids": IDS, "positions": AXES}).encode() + b"\r\n\r\n",
    ],
    ids=lambda dump: str(dump)[:30],
)
def test_a_dump_is_read_in_the_shapes_that_engines_give(put, dump):
    done = mmhandoff("diff", put(GOOD), "-", "--json", stdin=put(dump).read_bytes())
    assert (done.status, done.json["positions"]["status"]) == (0, "same")
    assert mmhandoff("diff", put(with_positions(GOOD, as_text)), put(dump)).status == 1


@pytest.mark.parametrize(
    ("dump", "phrase"),
    [
        ({"token_ids": IDS, "finish_reason": "stop"}, "seems to be an answer's tokens"),
        ({"error": {"code": "INTERNAL"}}, "a request that failed"),
        ({"input_ids": IDS, "prompt_token_ids": IDS[1:]}, "input_ids and prompt_token_ids differ"),
        ({"input_ids": [IDS, IDS]}, "shape [2, 25]"),
        ({"input_ids": [1, "2"]}, "input_ids[1] is a str"),
        ({"input_ids": [1, 2.5]}, "input_ids[1] is 2.5"),
        ({"input_ids": [True]}, "input_ids[0] is True"),
        ({"input_ids": [2**64]}, "must be an integer"),
        ({"input_ids": []}, "shape [0]"),
        ({"ids": [TEXT] * 3, "positions": [[0, 1, 2]] * 3}, "either its rows or its columns"),
        ({"ids": IDS, "positions": [*AXES, AXES[0]]}, "shape [4, 25]"),
        ({"ids": IDS, "positions": [AXES[0], AXES[1], []]}, "lists of unequal length"),
        ({"ids": IDS, "mrope_delta": [1, 2]}, "must be one integer"),
        ({"ids": IDS, "timestamps": ["0:01"]}, "list of seconds"),
        ({"prompt": "text"}, "no list of token ids"),
        ([{"ids": IDS}] * 2, "a list of 2 objects"),
        (b'{"ids": [1]}\n{"ids": [2]}', "2 JSON values"),
        (b'{"ids": [1], "ids": [2]}', "given twice"),
        (b"tensor([1, 2])", "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" * 200 + b"1" + b"]" * 200, "the list"),
        (b"", "it is empty"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_dump_that_is_wrong_or_could_mean_two_things_is_refused(put, dump, phrase):
    done = mmhandoff("diff", put(GOOD), path := put(dump))
    [line] = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert line.startswith(f"mmhandoff: file.malformed: {path}: ")
    assert phrase in line


def test_a_tokenizer_that_is_not_the_handoffs_is_pointed_out(qwen, put):
    other = replace(GOOD, token_ids=(2**31, *IDS[1:]))
    done = mmhandoff("diff", put(GOOD), put(other), "--model", qwen.folder)
    assert "made with another vocabulary" in done.words
    assert f"<id {2**31}>" in done.words


def test_the_manual_gives_the_verdict_and_every_key_of_a_dump():
    manual = (services.ROOT / "docs/tools.md").read_text()
    assert VERDICT in manual
    assert [
        key for key in (*IDS_KEYS, *LOOSE_IDS, *POSITIONS, *DELTA) if f"`{key}`" not in manual
    ] == []
