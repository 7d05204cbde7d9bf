"""Requests as people write them."""

import base64
import copy
import random

import numpy as np
import pytest

from mmhandoff.client import Frames
from mmhandoff.client.request import read_chat
from mmhandoff.client.sampling import read_sampling
from mmhandoff.core import InvalidRequestError
from mmhandoff.core.sampling import Sampling
from tests.support.chats import ask, image
from tests.support.refusals import refused

DATA = bytes(range(256))[::-1]
BASE64 = base64.b64encode(DATA).decode()


def test_content_may_be_a_string_or_parts():
    as_string = {"messages": [{"role": "user", "content": "hello", "name": "me"}]}
    assert read_chat(as_string).chat.messages[0].text == "hello"
    assert read_chat(ask("hello")).chat.messages[0].parts[0].text == "hello"


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: str(path),
        lambda path: {"url": str(path), "detail": "auto"},
        lambda path: path,
        lambda path: path.as_uri(),
        lambda path: f"file://{path}",
        lambda path: f"FILE://localhost{path}",
        lambda _: f"data:image/png;base64,{BASE64}",
        lambda _: f"data:text/plain;charset=utf-8;BASE64,{BASE64.rstrip('=')}",
        lambda _: " data:;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        lambda _: "data:image/png;base64," + base64.urlsafe_b64encode(DATA).decode(),
        lambda _: "data:image/png;base64," + BASE64.replace("+", "%2B").replace("=", "%3D"),
        lambda _: "data:," + "".join(f"%{byte:02x}" for byte in DATA),
    ],
)
def test_every_spelling_of_a_source_gives_its_bytes(tmp_path, spell):
    (path := tmp_path / "mon été #1?.png").write_bytes(DATA)
    upload = read_chat(ask({"type": "image_url", "image_url": spell(path)}))
    assert upload.uploads == [DATA]
    assert upload.chat.messages[0].parts[0].image.upload_bytes == 256


def test_a_web_address_is_left_for_the_encoder():
    upload = read_chat(ask(image("http://127.0.0.1/a b.png")))
    assert upload.uploads == []
    assert upload.chat.messages[0].parts[0].image.url == "http://127.0.0.1/a b.png"


@pytest.mark.parametrize(
    ("body", "rule", "phrase"),
    [
        ({}, "request.invalid", "messages"),
        ("hello", "request.invalid", "object"),
        ({"messages": [{"role": "user"}]}, "request.invalid", "messages[0].content"),
        (ask("\ud83d"), "request.invalid", "Unicode"),
        (ask("x", max_token=3), "request.unsupported", "did you mean 'max_tokens'"),
        ({"messages": [{"content": "x", "images": ["a.png"]}]}, "request.unsupported", "'images'"),
        (ask({"type": "text", "text": "x", "image": "a"}), "request.unsupported", "'image'"),
        (ask("x", best_of=2), "request.unsupported", "'best_of'"),
        (ask({"type": "input_audio"}), "request.unsupported", "input_audio"),
        (ask({"type": "video", "video": b"x", "fps": 1}), "request.unsupported", "'fps'"),
        (ask({"type": "image_url", "url": "x"}), "request.invalid", "content[0].image_url"),
        (ask("x", image("no such file.png")), "media.unreadable", "content[1]: cannot read"),
        (ask(image("/dev/zero")), "media.unreadable", "device"),
        (ask(image("s3://bucket/key")), "media.bad_url", "'s3'"),
        (ask(image("file://photos/a.png")), "media.bad_url", "file:///path"),
        (ask(image("data:image/png;base64,@@@@")), "media.bad_url", "base64"),
        (
            ask({"type": "video", "video": Frames(np.zeros((2, 3, 8, 8)))}),
            "frames.invalid",
            "uint8",
        ),
        (ask("x", mm_processor_kwargs={"fps": float("nan")}), "request.invalid", "JSON"),
    ],
)
def test_a_wrong_request_names_its_fault(body, rule, phrase):
    with refused(rule, phrase, kind=InvalidRequestError):
        read_chat(body)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"model": "m", "stream": True, "n": 1, "presence_penalty": 0.0, "stop": None}, {}),
        ({"max_completion_tokens": 3.0, "stop": "."}, {"max_tokens": 3, "stop": (".",)}),
        ({"seed": -5, "top_k": -1}, {"seed": -5, "temperature": 1.0}),
        ({"seed": np.int64(5), "temperature": 0}, {"seed": 5}),
    ],
)
def test_sampling_fields(fields, expected):
    assert Sampling.from_proto(read_sampling(fields)) == Sampling(**expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": "8"},
        {"max_tokens": True},
        {"max_tokens": 1, "max_completion_tokens": 2},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": 1.5},
        {"seed": 2**63},
        {"stop": [""]},
        {"stop": ["x"] * 65},
    ],
)
def test_a_wrong_sampling_field_is_named(fields):
    with pytest.raises(InvalidRequestError, match=next(iter(fields))):
        read_sampling(fields)


def test_any_value_in_any_place_gives_a_result_or_a_typed_error():
    values = [None, True, -1, 10**400, 1.5, float("inf"), "", "\0", "\udfff", [], [[]], {}, {1: 2}]
    sample = ask("x", image("data:,x"), temperature=1, top_p=1, top_k=1, seed=1, stop=["x"])
    sample |= {"mm_processor_kwargs": {"fps": 1}, "video_pruning_rate": 0.5, "cache_salt": "s"}
    chance, outcomes = random.Random(0), set()
    for _ in range(3000):
        holder = body = copy.deepcopy(sample)
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or chance.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = chance.choice(values)
        try:
            read_sampling(body), read_chat(body)
            outcomes.add("accepted")
        except InvalidRequestError as error:
            outcomes.add(error.rule)
    assert {"accepted", "request.invalid", "sampling.invalid"} <= outcomes


def test_a_strangers_request_cannot_name_a_local_file(tmp_path):
    (path := tmp_path / "private.png").write_bytes(b"private")
    for source in (path, str(path), path.as_uri(), f" FILE:{path}"):
        with refused("media.local_file"):
            read_chat(ask({"type": "image", "image": source}), local_files=False)
    assert read_chat(ask(image("data:,public")), local_files=False).uploads == [b"public"]
