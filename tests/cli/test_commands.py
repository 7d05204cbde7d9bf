"""The command, as a user runs it."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import fields

import psutil
import pytest

from mmhandoff.client import Client
from mmhandoff.core import Limits
from mmhandoff.server.settings import EncoderSettings, PrefillSettings
from tests.support.chats import ask, image, video
from tests.support.oracle import TOLERANCE
from tests.support.services import MMHANDOFF, ROOT, Process, eventually, service
from tests.tools.command import addresses
from tests.tools.command import mmhandoff as in_this_process


def mmhandoff(*words, **environment):
    command = [MMHANDOFF, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_each_of_n_answers_is_printed_whole(qwen, qwen_services, tmp_path):
    request = ask("What is", temperature=1, seed=3)
    (path := tmp_path / "request.json").write_text(json.dumps(request | {"n": 2}))
    words = ["run", "--requests", path, *(f"--{k}={v}" for k, v in qwen_services.items())]
    first, second = (qwen.oracle.answer(request | {"seed": seed}) for seed in (3, 4))
    choices = json.loads(mmhandoff(*words, "--json").stdout)["choices"]
    assert [each["token_ids"] for each in choices] == [first.token_ids, second.token_ids]
    printed = f"{first.text.lstrip()}\n[answer 2] {second.text.lstrip()}\n"
    assert mmhandoff(*words).stdout == printed.replace("\r", "\n")  # as text mode reads it


def test_a_file_of_requests_gives_a_line_each_and_a_bad_one_fails_alone(qwen, files, tmp_path):
    good = [files.mixed(), ask("What is")]
    bodies = [good[0], ask(image("missing.png")), ask(video(files.picture())), good[1]]
    (path := tmp_path / "requests.jsonl").write_text("\n".join([*map(json.dumps, bodies), "{"]))
    done = mmhandoff(
        *("run", "--model", qwen.folder, "--requests", path, "--json", "--layout"),
        *("--chunk-tokens=7", "--concurrency=3", "--device=cpu"),
    )
    first, missing, undecodable, second, cut_off = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1
    assert "Loading" in done.stderr
    assert "Traceback" not in done.stderr
    for line, request in zip((first, second), good, strict=True):
        expected = qwen.oracle.answer(request)
        assert line.pop("logprobs") == pytest.approx(expected.logprobs, abs=TOLERANCE)
        assert line.pop("usage")["total_tokens"] == len(expected.prompt) + 4
        assert line.pop("timings")["prefill_ms"] > 0
        assert line == {
            "text": expected.text,
            "token_ids": expected.token_ids,
            "finish_reason": "length",
            "prompt_token_ids": expected.prompt,
            "positions": expected.positions,
            "mrope_delta": expected.delta,
            "timestamps": line["timestamps"],
        }
    assert first["timestamps"] == [pytest.approx([0.3, 1.45, 2.6]), pytest.approx([0.3, 1.6])]
    assert second["timestamps"] == []
    assert missing["error"].keys() == {"code", "rule", "message"}
    assert [
        (each["error"]["code"], each["error"]["rule"]) for each in (missing, undecodable, cut_off)
    ] == [
        ("INVALID_ARGUMENT", rule)
        for rule in ("media.unreadable", "media.undecodable", "request_file.malformed")
    ]


def test_a_question_prints_the_answer_and_then_what_was_handed_over(qwen, qwen_services, files):
    flags = "--video", files.clip(), "--image", files.picture(), "--max-tokens=6", "--fps=3"
    done = mmhandoff("run", *addresses(qwen_services), *flags, "What is")
    parts = image(files.picture()), video(files.clip()), "What is"
    expected = qwen.oracle.answer(ask(*parts, max_tokens=6, mm_processor_kwargs={"fps": 3}))
    assert (done.returncode, done.stdout) == (0, expected.text.lstrip() + "\n")
    for fact in (f"{len(expected.prompt)} tokens", "5 runs of 6", "timestamps 0.20", "kB of rows"):
        assert fact in done.stderr


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield f"127.0.0.1:{taken.getsockname()[1]}"


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("run --video missing.mp4 x", "cannot read 'missing.mp4': No such file"),
        ("run --requests missing.jsonl", "cannot read 'missing.jsonl': No such file"),
        ("run --model ./no/such/folder x", "neither a folder nor a hub name"),
        ("run --model nobody/nothing x", "'nobody/nothing' is not a folder"),
        ("run --model {folder} x", "'mllama' cannot be served: it reads media by cross-att"),
        (
            "run --encoder {closed} --prefill {closed} x",
            "the encoder at {closed} cannot be reached",
        ),
        ("encoder --model {folder} --listen {taken}", "Address already in use"),
        ("encoder --model {folder} --listen 0.0.0.0:1", "give --advertise"),
        ("prefill --model {folder} --listen 50051", "not host:port"),
        (
            "prefill --model {folder} --listen 127.0.0.1:0 --engine x",
            "not one of sglang, transformers",
        ),
    ],
)
def test_what_is_missing_gives_one_clear_line(command, phrase, tmp_path, taken_port, closed_port):
    (tmp_path / "config.json").write_text('{"model_type": "mllama"}')
    names = {"folder": tmp_path, "taken": taken_port, "closed": closed_port}
    done = mmhandoff(*command.format(**names).split(), HF_HUB_OFFLINE="1")
    [line] = [each for each in done.stderr.splitlines() if not each.startswith("Loading")]
    assert (done.returncode, done.stdout) == (1, "")
    assert line.startswith("mmhandoff: ")
    assert phrase.format(**names) in line


@pytest.mark.parametrize(
    "command",
    [
        "run",
        "run --encoder a:1 x",
        "run --layout x",
        "prefill --model m --listen a:1 --chunk-tokens 0",
    ],
)
def test_wrong_usage_exits_with_2(command):
    assert in_this_process(*command.split()).status == 2


@pytest.mark.parametrize(
    ("when", "how"),
    [("Loading", signal.SIGINT), ("ready", signal.SIGINT), ("ready", signal.SIGKILL)],
)
async def test_no_child_outlives_the_command(rig, when, how):
    answer, never = rig.folder / "answer", {"load_after": str(rig.folder / "never")}
    environment = {
        "PYTHONPATH": f"{rig.folder}:{ROOT}",
        "MMHANDOFF_ENGINE": "synthetic",
        "MMHANDOFF_ENGINE_ARGS": json.dumps(never if when == "Loading" else {}),
    }
    command = [MMHANDOFF, "run", "--model", rig.folder, "--max-tokens=1000000", "x"]
    with (
        answer.open("w") as out,
        subprocess.Popen(
            ["env", "--default-signal=INT", *command],  # a shell's background job ignores Ctrl-C
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
            start_new_session=True,
        ) as run,
    ):
        next(line for line in run.stderr if when in line)
        if when == "ready":  # asyncio can mishandle a signal that comes just as it starts or sleeps
            await eventually(lambda: answer.stat().st_size)
        children = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, how)  # as a terminal does
        try:
            run.wait(60)
        finally:
            run.kill()
        if how == signal.SIGINT:
            assert run.returncode == 130
            assert not any(child.is_running() for child in children)
        assert "Traceback" not in run.stderr.read()  # ends when the children, who share it, do
    assert len(children) == 2


def test_every_setting_has_a_variable_and_a_line_in_the_manual(rig):
    manual = (ROOT / "docs/settings.md").read_text()
    helps = "".join(
        in_this_process(kind, "--help", columns=300).out for kind in ("encoder", "prefill")
    )
    names = {
        each.name for kind in (EncoderSettings, PrefillSettings, Limits) for each in fields(kind)
    }
    for name in names - {"limits"}:
        assert f"MMHANDOFF_{name.upper()}" in helps
        assert f"`--{name.replace('_', '-')}`" in manual

    settings = {
        "MODEL": rig.folder,
        "LISTEN": "127.0.0.1:0",
        "ENGINE": "synthetic",
        "MAX_FRAMES": 7,
    }
    environment = {f"MMHANDOFF_{name}": str(value) for name, value in settings.items()}
    with (
        Process(
            [MMHANDOFF, "encoder"], PYTHONPATH=f"{rig.folder}:{ROOT}", **environment
        ) as encoder,
        Client(encoder=encoder.address) as client,
    ):
        assert client.encoder_info().info.limits["max_frames"] == 7


@pytest.mark.parametrize(("module", "has_handlers"), [("cli.main", False), ("client", True)])
def test_commands_turn_off_the_fork_handlers_that_can_abort_a_service(module, has_handlers):
    code = f"""
import asyncio, os, mmhandoff.{module}, grpc

async def fork_while_serving():
    await (server := grpc.aio.server()).start()
    await asyncio.sleep(0.5)  # until its threads are polling, which the handlers then report
    os._exit(0) if os.fork() == 0 else os.wait()
    await server.stop(None)

asyncio.run(fork_while_serving())
"""
    environment = {name: value for name, value in os.environ.items() if "GRPC_" not in name}
    environment |= {"GRPC_VERBOSITY": "INFO"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (b"fork_posix" in done.stderr) == has_handlers, done.stderr


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, 3000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_the_towers_threads_spin_briefly_unless_told_otherwise(qwen, monkeypatch, given, spins):
    monkeypatch.delenv("OMP_WAIT_POLICY")
    options = {"log": subprocess.PIPE, "OMP_DISPLAY_ENV": "verbose"} | given
    with service("encoder", qwen.folder, "--device=cpu", **options) as encoder:
        shown = next(line for line in encoder.process.stderr if "GOMP_SPINCOUNT" in line)
    assert shown.strip() == f"GOMP_SPINCOUNT = '{spins}'"
