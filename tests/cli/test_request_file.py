import codecs
import json
import random

import pytest

from mmhandoff.cli.request_file import parse
from mmhandoff.core import InvalidRequestError
from tests.support.chats import ask
from tests.support.fuzzing import mutations
from tests.support.refusals import refused

BODIES = [ask("é \u2028 \x85 one"), ask("two\r\n")]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        "\r\n".join(["", LINES[0], " ", "", LINES[1], ""]).encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(codecs.BOM_UTF8 + line.encode() + b"\n" for line in LINES),
        json.dumps(BODIES).encode(),
        json.dumps(BODIES, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n".join(json.dumps(body, indent=2) for body in BODIES).encode(),
    ],
)
def test_every_way_of_saving_gives_the_same_requests(data):
    assert parse(data, "f") == BODIES


def test_an_array_among_lines_keeps_its_place_so_that_outputs_line_up():
    assert parse(f"{LINES[0]}\n[]\n{LINES[1]}".encode(), "f") == [BODIES[0], [], BODIES[1]]


def test_one_indented_object_is_one_request():
    assert parse(json.dumps(BODIES[0], indent=4).encode(), "f") == BODIES[:1]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (b'{"messages": [', "line 3, column 15"),
        ('{"é": 1}'.encode("cp1252"), "0xe9 is not UTF-8"),
        (b'{"seed": 1, "seed": 2}', "'seed' is given twice"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b"\0\0{}", "line 3, column 1"),
        (b'{"seed": 1,}', "trailing comma"),
        (b'{"seed": 1},', "trailing comma"),
        (b"// more", "remove the comment"),
    ],
    ids=["cut off", "not UTF-8", "repeated key", "deep", "zeros", "comma", "last", "comment"],
)
def test_a_bad_line_fails_alone_and_in_its_place(line, phrase):
    first, error, last = parse(b"\n".join([LINES[0].encode(), b"", line, LINES[1].encode()]), "f")
    assert [first, last] == BODIES
    assert phrase in error.message


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b" \n", "no requests"),
        (b"[]", "no requests"),
        (b'[\n{"a": 1}\n{"b": 2}\n]', "line 3"),
        (b'[\n{"a": 1},\n]', "trailing comma"),
    ],
)
def test_a_file_that_cannot_be_read_as_a_whole_is_refused_once(data, phrase):
    with refused("request_file.malformed", phrase):
        parse(data, "f")


@pytest.mark.parametrize("before", ["// my requests", "# one\r\n# two", "```json", "Here it is:\n"])
@pytest.mark.parametrize(
    "value",
    [json.dumps(BODIES, indent=2), json.dumps(BODIES), json.dumps(BODIES[0], indent=2)],
    ids=["indented array", "array", "indented object"],
)
def test_json_after_a_comment_or_a_code_fence_is_refused_once(before, value):
    with refused("request_file.malformed", f"{before.splitlines()[0]!r} comes before the JSON"):
        parse(f"{before}\n{value}\n```\n".encode(), "f")


def test_lines_after_a_comment_are_still_read():
    error, *requests = parse("\n".join(["# my requests", *LINES]).encode(), "f")
    assert (requests, "line 1" in error.message) == (BODIES, True)


def test_fuzzing_finds_only_typed_errors():
    outcomes = set()
    for sample in ("\n".join(LINES).encode(), json.dumps(BODIES, indent=1).encode("utf-16")):
        for data in mutations(sample, 2000, random.Random(0)):
            try:
                outcomes |= {type(request) for request in parse(data, "f")}
            except InvalidRequestError:
                outcomes.add("refused")
    assert {dict, InvalidRequestError, "refused"} <= outcomes
