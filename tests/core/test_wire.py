import json
import random
from dataclasses import fields, replace

import msgpack
import pytest

from mmhandoff import core
from mmhandoff.client import load, save
from mmhandoff.core import Lease, MMHandoffError, Span, check, wire
from mmhandoff.core.rules import every_violation
from mmhandoff.v1 import tensor_pb2
from tests.compat.schemas import messages_in
from tests.support.fuzzing import mutations
from tests.support.layouts import EVERY_MODALITY, Movie, Picture, Sound, edit, model, write
from tests.support.refusals import refused

HANDOFF = replace(
    write(1, Movie(kept=[True] * 5 + [False] * 3), Picture(), 1),
    cache_salt="tenant",
    extensions={"engine": msgpack.packb([1, {"a": 2}])},
)
UNKNOWN = b"\xf8\x07\x2a"  # field 127 of a newer schema


@pytest.mark.parametrize(("value", "message"), wire._PAIRS)
def test_a_value_has_every_field_of_its_message(value, message):
    on_the_wire = {
        "source" if field.name in ("inline_bytes", "lease") else field.name
        for field in message.DESCRIPTOR.fields
    }
    assert {field.name for field in fields(value)} - {"_unknown"} == on_the_wire


@pytest.mark.parametrize(
    "carry",
    [
        lambda handoff: core.from_bytes(core.to_bytes(handoff)),
        lambda handoff: core.from_msgpack(core.to_msgpack(handoff)),
        lambda handoff: core.from_json(json.loads(json.dumps(core.to_json(handoff)))),
    ],
)
def test_unknown_fields_at_every_depth_survive_a_relay_that_edits(carry):
    place = tensor_pb2.Location(bulk_socket={"address": "host:2"}).SerializeToString()
    sent = core.to_proto(edit(HANDOFF, "items.1.rows.source", Lease("id", "host:1", 5.0, (place,))))
    for message in list(messages_in(sent)):
        message.MergeFromString(UNKNOWN)
    relayed = carry(replace(core.from_proto(sent), cache_salt="edited"))
    check(relayed)
    sent.cache_salt = "edited"
    assert core.to_bytes(relayed) == sent.SerializeToString(deterministic=True)


def test_timestamps_stay_float64_and_a_zero_delta_stays_present():
    handoff = edit(edit(HANDOFF, "items.0.groups.0.timestamp", 0.15), "mrope.delta", 0)
    back = core.from_bytes(core.to_bytes(handoff))
    assert f"{back.items[0].groups[0].timestamp:.1f}" == "0.1"  # float32 would give 0.2
    assert back.mrope.delta == 0


def test_an_empty_label_at_the_first_token_stays_present():
    back = core.from_bytes(core.to_bytes(write(Movie(), identity=model(framed="none"))))
    assert back.items[0].groups[0].timestamp_tokens == Span(0, 0)


def test_secrets_stay_out_of_a_repr():
    text = repr(edit(HANDOFF, "items.0.rows.source", Lease("the-id", "host:1")))
    assert "the-id" not in text
    assert "tenant" not in text


def test_what_cannot_be_read_or_written_is_named():
    with refused("wire.malformed"):
        core.from_bytes(b"\xff")
    with refused("wire.malformed", "Span"):
        core.to_bytes(edit(HANDOFF, "items.0.runs.0.offset", -1))
    with refused("version.major_unsupported", "2"):
        core.from_json(core.to_json(HANDOFF) | {"mmhandoff": 2})
    for packed in (b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", msgpack.packb({"mmhandoff": 1})):
        with refused("envelope.malformed"):
            core.from_msgpack(packed)


def test_fuzzing_the_readers_finds_only_typed_errors(tmp_path):
    path = tmp_path / "saved"
    save(HANDOFF, path)

    def read_file(data):
        path.write_bytes(data)
        return load(path)

    def read_json(data):
        return core.from_json({"mmhandoff": 1, "handoff": data.decode("latin-1")})

    readers = [
        (core.from_bytes, core.to_bytes(HANDOFF), 10_000),
        (core.from_msgpack, core.to_msgpack(HANDOFF), 2000),
        (read_json, core.to_json(HANDOFF)["handoff"].encode(), 2000),
        (read_file, path.read_bytes(), 2000),
    ]
    for read, sample, count in readers:
        rules = set()
        for data in mutations(sample, count, random.Random(0)):
            try:
                checked = check(read(data))
            except MMHandoffError as error:
                rules.add(error.rule)
            else:
                checked.block_keys(1)
        assert len(rules) > 10  # the mutants get past the outer layer


@pytest.mark.parametrize("side", ["before", "after", "none"])
@pytest.mark.parametrize("scheme", ["plain", "mrope"])
def test_fuzzing_the_newer_formats_finds_only_typed_errors(scheme, side):
    is_plain = scheme == "plain"
    identity = model(scheme, side, modalities=EVERY_MODALITY, uncuttable=("image", "video"))
    movie = Movie(3, 1, 2, [True, False, False, False, True, True], gridless=is_plain)
    parts = [movie, Picture(1, 1, gridless=is_plain), *[Sound(1)] * is_plain]
    rules = set()
    for data in mutations(core.to_bytes(write(*parts, identity=identity)), 2000, random.Random(0)):
        try:
            every_violation(handoff := core.from_bytes(data))
            check(handoff).block_keys(1)
        except MMHandoffError as error:
            rules.add(error.rule)
    assert len(rules) > 20
