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
from mmhandoff.v1 import prefill_pb2
from tests.support.chats import ask, image, video
from tests.support.refusals import refused

DATA = bytes(range(256))[::-1]
BASE64 = base64.b64encode(DATA).decode()
TWO_FRAMES = {"type": "video", "video": [b"x", b"y"]}
INDEXED = {"media_io_kwargs": {"video": {"frames_indices": [0, 300]}}}
FOR_LISTS = "request.unsupported", "lists of frames"


def input_audio(**inner):
    return {"type": "input_audio", "input_audio": inner}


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


def test_parts_are_read_as_transformers_writes_them(tmp_path):
    (path := tmp_path / "file").write_bytes(DATA)
    for kind in ("image", "video", "audio"):
        expected = read_chat(ask({"type": kind, kind: DATA}))
        for source in ({"url": path.as_uri()}, {"path": str(path)}, {"base64": BASE64}):
            assert read_chat(ask({"type": kind} | source)) == expected


def test_audio_is_read_as_openai_and_vllm_write_it(tmp_path):
    (path := tmp_path / "file").write_bytes(DATA)
    expected = read_chat(ask({"type": "audio", "audio": DATA}))
    assert expected.uploads == [DATA]
    assert expected.chat.messages[0].parts[0].audio.upload_bytes == 256
    url = f"data:audio/wav;base64,{BASE64}"
    for part in (
        input_audio(data=BASE64, format="mp3"),
        input_audio(data=url),
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "audio_url", "audio_url": str(path)},
        {"type": "audio", "audio": path},
    ):
        assert read_chat(ask(part)) == expected


@pytest.mark.parametrize(
    "part", [{"type": "input_audio"}, input_audio(data="", format="wav"), {"type": "audio_url"}]
)
def test_a_uuid_may_stand_for_audio(part):
    upload = read_chat(ask(part | {"uuid": "a"}))
    assert (upload.uploads, upload.chat.required_features) == ([], ["uuid", "audio"])


def test_a_video_file_that_is_labelled_as_jpegs_is_still_a_file():
    upload = read_chat(ask(video(f"data:video/jpeg;base64,{BASE64}")))
    assert upload.chat.messages[0].parts[0].video.upload_bytes == 256


def test_a_chat_requires_only_the_features_that_it_uses():
    def required(*parts, **fields):
        return list(read_chat(ask(*parts, **fields)).chat.required_features)

    file, rate = video("data:,x"), {"mm_processor_kwargs": {"fps": 1}}
    assert required(file, {"type": "image", "url": "data:,x"}, **rate) == []
    assert required(file | {"fps": 1}) == ["part_options"]
    assert required(TWO_FRAMES, **rate) == ["frame_list"]
    assert required(file, input_audio(data=BASE64)) == ["audio"]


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
        (ask({"type": "file"}), "request.unsupported", "'file'"),
        (ask({"type": ["audio"]}), "request.unsupported", "['audio']"),
        (ask({"type": "input_audio"}), "request.invalid", "input_audio is missing"),
        (ask(input_audio(format="wav")), "request.invalid", "input_audio.data is missing"),
        (ask(input_audio(data="AAAA", rate=8000)), "request.unsupported", "'rate'"),
        (ask(input_audio(data="./speech.wav")), "media.bad_url", "base64"),
        (ask({"type": "input_audio", "input_audio": "a.wav"}), "request.invalid", "an object"),
        (ask({"type": "audio", "audio": np.zeros(8)}), "request.invalid", "to a WAV file"),
        (ask({"type": "audio", "audio": b"x", "fps": 1}), "request.unsupported", "'fps'"),
        (ask({"type": "image", "image": b"x", "fps": 1}), "request.unsupported", "'fps'"),
        (ask({"type": "video", "video": b"x", "video_end": 1}), "request.unsupported", "video_end"),
        (ask({"type": "video", "video": b"x", "sample_fps": 1}), "request.unsupported", "a list"),
        (ask({"type": "image_url"}), "request.invalid", "content[0].image_url is missing"),
        (ask({"type": "image", "image": 1}), "request.invalid", "content[0].image must be"),
        (ask({"type": "image", "url": "x", "path": "y"}), "request.invalid", "both"),
        (ask({"type": "video", "video": []}), "request.invalid", "no frames"),
        (ask(TWO_FRAMES | {"video": [b"x", 1]}), "request.invalid", "content[0].video[1]"),
        (ask(TWO_FRAMES), "frames.times_missing", "give fps"),
        (ask(video("data:video/jpeg;base64,/9j/,/9j/")), "frames.times_missing", "give fps"),
        (ask(TWO_FRAMES | {"fps": 1, "sample_fps": 2}), "request.invalid", "differs"),
        (ask(TWO_FRAMES, mm_processor_kwargs={"fps": [1, 2]}), "request.invalid", "2 rates"),
        (ask(TWO_FRAMES, media_io_kwargs={"video": {"num_frames": 1}}), *FOR_LISTS),
        (ask(TWO_FRAMES, media_io_kwargs={"image": {"mode": "L"}}), *FOR_LISTS),
        (ask(TWO_FRAMES | {"sample_fps": "1"}), "request.invalid", "sample_fps must be"),
        (ask(TWO_FRAMES | {"fps": 30}, **INDEXED), "request.invalid", "the source's fps"),
        (ask(TWO_FRAMES, mm_processor_kwargs={"fps": 2}, **INDEXED), "request.invalid", "source's"),
        (ask(video("data:,x"), media_io_kwargs={"video": {"fps": 1}}), *FOR_LISTS),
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
        ({"top_k": -1}, {}),
        ({"top_k": 0, "min_p": 0}, {}),
        ({"top_k": 1}, {"top_k": 1, "temperature": 1.0}),
        ({"min_p": 0.1}, {"min_p": 0.1, "temperature": 1.0}),
        ({"seed": -5, "top_k": -1}, {"seed": -5, "temperature": 1.0}),
        ({"seed": np.int64(5), "temperature": 0}, {"seed": 5}),
    ],
)
def test_sampling_fields(fields, expected):
    assert Sampling.from_proto(read_sampling(fields)) == Sampling(**expected)


def test_no_cut_is_greedy_whichever_side_is_of_0_1_0():
    assert not read_sampling({"top_k": -1}).ListFields()
    assert Sampling.from_proto(prefill_pb2.Sampling(top_k=0)).temperature == 0


def test_fields_that_ask_for_nothing_are_accepted():
    plain = {"messages": [{"role": "assistant", "content": ""}]}
    body = {
        "messages": [{"role": "assistant", "content": None}],
        **{"tool_choice": "none", "parallel_tool_calls": False, "modalities": ["text"]},
        **{"response_format": {"type": "text"}, "service_tier": "auto", "min_p": 0},
        **{"safety_identifier": "someone", "prompt_cache_key": "key"},
    }
    assert read_chat(body) == read_chat(plain)
    assert Sampling.from_proto(read_sampling(body)) == Sampling()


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
    sample |= {"mm_processor_kwargs": {"fps": [1]}, "video_pruning_rate": 0.5, "cache_salt": "s"}
    sample["messages"][0]["content"].append(TWO_FRAMES | {"max_pixels": 1})
    times = {"fps": 1, "frames_indices": [0, 1], "total_num_frames": 2, "duration": 2}
    sample["media_io_kwargs"] = {"video": times}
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
        for part in ({"type": "image", "path": source}, {"type": "video", "video": [source]}):
            with refused("media.local_file"):
                read_chat(ask(part), local_files=False)
    assert read_chat(ask(image("data:,public")), local_files=False).uploads == [b"public"]
