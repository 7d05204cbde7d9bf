"""Writes the kit's cases.json. `make snapshots` runs it.

Layouts and positions come from tests/support/layouts.py, and windows from the loops below. Of the
core, only the value classes and the serialiser are used.
"""

import base64
import json
import struct
from dataclasses import replace

import msgpack
import numpy as np
from google.protobuf.json_format import MessageToDict

from mmhandoff.core import FrameGroup, Grid, Handoff, Mrope, Span, TensorHandle, to_bytes, to_proto
from tests.conformance import additions, invalid
from tests.support import layouts
from tests.support.layouts import END, IMAGE, START, TEXT, TIME, VIDEO, Movie, Picture, edit, write
from tests.support.services import ROOT

PATH = ROOT / "proto/mmhandoff/conformance/cases.json"
MODELS = {
    "mrope-timestamps": layouts.model("mrope", framed=True),
    "mrope": layouts.model("mrope", framed=False),
    "plain-timestamps": layouts.model("plain", framed=True),
    "plain": layouts.model("plain", framed=False),
}
ONE_PAD = "plain-timestamps-one-pad"
UNKNOWN_FIELD = b"\xf8\xff\x7f\x2a"  # number 262143


def window(handoff, start, stop, size=None):
    size, count = size or stop - start, len(handoff.token_ids)
    placed = {}
    for item in handoff.items:
        values = [int(value) for (value,) in struct.iter_unpack("<f", item.rows.source.data)]
        for run in item.runs:
            for index in range(run.offset, run.offset + run.length):
                placed[index] = [[values.pop(0), values.pop(0)] for _ in range(3)]
    positions = list(range(start, stop))
    if handoff.mrope:
        code = {"int32": "<i", "int64": "<q"}[handoff.mrope.positions.dtype]
        flat = [value for (value,) in struct.iter_unpack(code, handoff.mrope.positions.source.data)]
        positions = [[flat[axis * count + index] for index in positions] for axis in range(3)]
    rows = [placed.get(index) if index < stop else None for index in range(start, start + size)]
    return {
        "start": start,
        "stop": stop,
        "size": size,
        "token_ids": handoff.token_ids[start:stop],
        "positions": positions,
        "media_mask": [row is not None for row in rows],
        "rows": [[row[level] if row else [0, 0] for row in rows] for level in range(3)],
    }


def valid(name, handoff, *ranges):
    """By default in two windows, which meet inside the first item if they may. One is padded."""
    count, legal = len(handoff.token_ids), layouts.legal_cuts(handoff)
    cut = handoff.items[0].runs[0].offset + 1 if handoff.items else 1
    cut = min(index for index in legal if index >= cut)
    ranges = ranges or [(0, cut), (cut, count, count - cut + 1)]
    return {
        "name": name,
        "handoff": handoff,
        "windows": [window(handoff, *each) for each in ranges],
        "next_position": count + (handoff.mrope.delta if handoff.mrope else 0),
    } | ({"refused_windows": refused} if (refused := list(refused_windows(count, legal))) else {})


def refused_windows(count, legal):
    """For each index inside an uncuttable run, a chunk that ends there and what a hit leaves."""
    for index in range(count):
        if index not in legal:
            cuts = [max(n for n in legal if n < index), min(n for n in legal if n > index)]
            for start, stop in ((0, index), (index, count)):
                yield {"start": start, "stop": stop, "index": index, "nearest_cuts": cuts}


def valid_cases(model):
    def prompt(*parts):
        return write(*parts, identity=model)

    text = prompt(3)
    extension = msgpack.packb({"a": [1, b"\x90", {2: None}], "b": msgpack.ExtType(1, b"\x91")})
    yield valid("valid/text", text)
    yield valid("valid/extension", replace(text, extensions={"conformance": extension}))
    newer = replace(edit(text, "version.minor", 999), _unknown=UNKNOWN_FIELD)
    yield valid("valid/newer-minor-version", newer)
    yield valid("valid/wide-image", prompt(1, Picture(2, 3), 1))
    yield valid("valid/video", prompt(1, Movie(stride=3), 1))
    yield valid("valid/video-then-image-of-one-size", prompt(Movie(1, 2, 1), Picture(1, 2), 1))
    if model.position_scheme == "plain":
        yield valid("valid/tiled-image", prompt(1, Picture(1, 2, tiles=2), 1))
        return
    yield valid("valid/pruned-unevenly", prompt(1, Movie(3, kept=invalid.KEPT), 1))
    wide = layouts.with_positions(prompt(Picture(1, 2), 1), lambda sent: sent.astype("i8"))
    yield valid("valid/int64-positions", wide)


def founding_faults(model):
    def prompt(*parts):
        return write(*parts, identity=model)

    yield valid("fault/chunk-boundary/last-image", prompt(1, Picture(), 1), (0, 2), (2, 6), (6, 8))
    followed = prompt(1, Picture(), 1, Picture(3, 1), 1)
    yield valid("fault/chunk-boundary/another-follows", followed, (0, 2), (2, 6), (6, 14))
    if model is MODELS["mrope-timestamps"]:  # the only kind that has had deepstack levels
        hit = prompt(1643, Picture(2, 4), 4)
        yield valid("fault/deepstack-buffer", hit, (1640, 1648), (1648, 1657, 16))
    if model.format.timestamps_in_prompt:
        yield from rebuilt_prompt(model)


def rebuilt_prompt(model):
    """20 groups with timestamps of 6 tokens, and what a receiver makes of the bare placeholder."""

    has_mrope = model.position_scheme == "mrope"

    def ending(writer, groups):
        writer.finish("video", Grid(20, 2, 2), groups=groups)
        writer.text(TEXT)
        positions = TensorHandle.inline(np.array(writer.positions, np.int32).T)
        mrope = Mrope(positions, writer.next - len(writer.ids)) if has_mrope else None
        handoff = Handoff(model=model, token_ids=writer.ids, items=writer.items, mrope=mrope)
        return additions.requiring(handoff, *["frame_labels"] * bool(model.format.frame_label))

    writer, groups = layouts.Writer(model), []
    writer.text(TEXT, TEXT, TEXT)
    for step in range(20):
        groups.append(FrameGroup(step / 2, Span(step, 1), Span(len(writer.ids), 6)))
        writer.text(*[TIME] * 6, START)
        writer.block(VIDEO, [0], 1, 1, iter([True]))
        writer.text(END)
    sent = ending(writer, groups)

    writer = layouts.Writer(model)
    writer.text(TEXT, TEXT, TEXT, START)
    writer.block(VIDEO, range(20), 1, 1, iter([True] * 20))
    writer.text(END)
    rebuilt = ending(writer, [replace(group, timestamp_tokens=None) for group in groups])

    name = "fault/rebuilt-prompt"
    yield valid(f"{name}/as-encoded", sent, (0, 13), (172, 184))
    too_long = ["mrope.length_mismatch"] * has_mrope
    for variant, handoff, rules in [
        ("ids", replace(sent, token_ids=rebuilt.token_ids), [*too_long, "runs.out_of_bounds"]),
        ("ids-and-runs", replace(rebuilt, mrope=sent.mrope), too_long),
        ("everything", rebuilt, ["timestamps.tokens_missing"]),
    ]:
        if rules:  # with plain positions, the ids and the runs are everything
            yield {"name": f"{name}/{variant}", "handoff": handoff, "rules": rules}


def cases_of(model):
    yield from valid_cases(model)
    yield from founding_faults(model)
    yield from (broken(*each) for each in invalid.cases(model))
    yield {"name": "invalid/wire.malformed", "handoff": b"\xff", "rules": ["wire.malformed"]}


def broken(rule, variant, handoff, limits=None):
    case = {"name": f"invalid/{rule}/{variant}".rstrip("/"), "handoff": handoff, "rules": [rule]}
    return case | ({"limits": limits} if limits else {})


def feature_cases(models):
    """(model, case). Each case lists the features that it is about, and those that it requires."""
    for name, features, write_cases in additions.SUITES:
        model = models[name]
        cases = [
            valid(*each) if each[0].startswith(("valid/", "fault/")) else broken(*each)
            for each in write_cases(model)
        ]
        if write_cases is additions.frame_labels and model.format.frame_label == "before":
            cases += rebuilt_prompt(model)
        for case in cases:
            required = case["handoff"].version.required_features
            yield name, case | {"features": sorted({*features, *required})}


def text():
    models = MODELS | {ONE_PAD: layouts.model("plain", video_pad=IMAGE)}
    cases = [(name, case) for name, model in MODELS.items() for case in cases_of(model)]
    shared = write(Movie(1, 1, 2), Picture(1, 2), Picture(2, 1), 1, identity=models[ONE_PAD])
    cases.append((ONE_PAD, valid("valid/items-share-a-pad-id", shared)))

    def compact(value):
        return json.dumps(value, separators=(",", ":"))

    def line(model, case):
        handoff = case["handoff"]
        data = base64.b64encode(handoff if isinstance(handoff, bytes) else to_bytes(handoff))
        rest = {key: value for key, value in case.items() if key != "handoff"}
        return compact({"name": case["name"], "model": model, **rest, "handoff": data.decode()})

    def described(model):
        return MessageToDict(
            to_proto(write(identity=model)).model, preserving_proto_field_name=True
        )

    def section(prefix, models, cases):
        identities = ",\n".join(f'"{name}":{compact(described(models[name]))}' for name in models)
        lines = ",\n".join(line(*each) for each in cases)
        return f'"{prefix}models":{{\n{identities}\n}},"{prefix}cases":[\n{lines}\n]'

    later = section("feature_", additions.MODELS, feature_cases(models | additions.MODELS))
    return f"{{{section('', models, cases)},{later}}}\n"


if __name__ == "__main__":
    PATH.write_text(text())
