"""What someone at a prompt meets: help, the version, completion, and warnings of mistakes."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
import typer

from mmhandoff.cli import engine_servers
from mmhandoff.cli.main import app
from tests.cli.settings_seen import settings_of, usage_error
from tests.support.services import MMHANDOFF, ROOT
from tests.tools.command import mmhandoff


def walk(command, path=()):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, (*path, name))


COMMANDS = dict(walk(typer.main.get_command(app)))
every_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


@every_command
def test_help_fits_80_columns_and_has_every_flag_whole(path):
    short, long = mmhandoff(*path, "-h"), mmhandoff(*path, "--help")
    assert (short.status, short) == (0, long)
    assert max(map(len, short.out.splitlines())) <= 80
    assert short.out.isascii()
    words = set(re.findall(r"[\w-]+", short.out))
    for each in COMMANDS[path].params:
        assert " ".join(each.help.split()) in short.words
        if each.param_type_name == "option":
            assert {*each.opts, *each.secondary_opts, *filter(None, [each.envvar])} <= words


@every_command
def test_each_command_has_examples_that_parse(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("encoder.yaml", "prefill.yaml"):
        Path(name).write_text("model: m")
    _, examples = mmhandoff(*path, "-h").out.split("\nExamples:\n")
    lines = [shlex.split(line) for line in examples.replace("\\\n", "").splitlines()]
    assert lines
    for words in lines:
        assert words[: len(path) + 1] == ["mmhandoff", *path]
        own = max((each for each in COMMANDS if tuple(words[1 : len(each) + 1]) == each), key=len)
        assert not hasattr(COMMANDS[own], "commands")
        COMMANDS[own].make_context(own[-1], words[len(own) + 1 :])


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("encoder", "[choices: transformers, trtllm; default: transformers;"),
        ("prefill", "[choices: sglang, transformers, trtllm, vllm; default: transformers;"),
        ("run", "[choices: sglang, transformers, trtllm, vllm]"),
        ("check", "[choices: auto, float32, float16, bfloat16]"),
        ("prefill", "[choices: auto, cuda_ipc, shared_memory, nixl, bulk_socket, grpc;"),
        ("vllm serve", "[choices: auto, shared_memory, nixl, bulk_socket, grpc;"),
        ("serve", "[choices: text, json; default: text;"),
        ("encoder", "[default: 4GiB; env: MMHANDOFF_MAX_HELD_BYTES]"),
        ("encoder", "[default: 64KiB; env: MMHANDOFF_INLINE_BYTES]"),
        ("encoder", "[default: on; env: MMHANDOFF_SHARED_MEMORY]"),
    ],
)
def test_help_lists_choices_and_defaults_as_they_are_typed(command, phrase):
    assert phrase in mmhandoff(*command.split(), "-h").words


@pytest.mark.parametrize("path", [(), ("dynamo",)])
def test_a_group_with_no_command_prints_its_help_and_exits_with_2(path):
    done = mmhandoff(*path)
    assert (done.status, done.out) == (2, mmhandoff(*path, "-h").out)


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    done = mmhandoff("--version")
    assert (done.status, done.out) == (0, f"mmhandoff {version}\n")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_server_is_given_its_own_config_flag(engine, monkeypatch):
    def stop(context, words, flags):
        raise LookupError(words, flags.max_held_bytes)

    monkeypatch.setattr(engine_servers, "_vetted", stop)
    with pytest.raises(LookupError) as caught:
        mmhandoff(engine, "serve", "m", "--config", "theirs.yaml", "--max-held-bytes=1GiB")
    assert caught.value.args == (["m", "--config", "theirs.yaml"], 1 << 30)


def test_bash_completes_commands_flags_and_choices_without_torch(tmp_path):
    script = """
        eval "$(mmhandoff --show-completion)"
        tab() {
            COMP_WORDS=(mmhandoff "$@") COMP_CWORD=$#
            _mmhandoff_completion mmhandoff
            echo "${COMPREPLY[@]}"
        }
        tab enc
        tab encoder --config missing.yaml --max-he
        tab prefill --transport s
        tab prefill --engine t
    """
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = os.environ | {
        "PATH": f"{Path(MMHANDOFF).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "MMHANDOFF_NONSENSE": "1",
    }
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    expected = ["encoder encode", "--max-held-bytes", "shared_memory", "transformers trtllm"]
    assert (done.stdout.splitlines(), done.stderr) == (expected, "")


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("encoder --modle=m", "No such option '--modle'; did you mean '--model'?"),
        ("encoder --tls_cert c", "No such option '--tls_cert'; did you mean '--tls-cert'?"),
        ("encoder --tls-crl c", "No such option '--tls-crl'"),
        ("run --min-tokens 1", "No such option '--min-tokens'"),
        ("--verison", "No such option '--verison'; did you mean '--version'?"),
        ("prefil", "No such command 'prefil'; did you mean 'prefill'?"),
        ("decode", "No such command 'decode'"),
        ("vllm sevre", "No such command 'sevre'; did you mean 'serve'?"),
    ],
)
def test_a_mistyped_flag_or_command_gets_a_hint_and_another_word_gets_none(command, error):
    assert usage_error(*command.split()) == f"Error: {error}"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("MMHANDOFF_MODLE", "; did you mean 'MMHANDOFF_MODEL'?"),
        ("mmhandoff_model", "; did you mean 'MMHANDOFF_MODEL'?"),
        ("MMHANDOFF_API_KEYS", "; did you mean 'MMHANDOFF_API_KEY'?"),
        ("MMHANDOFF_MIN_FRAMES", ""),
        ("MMHANDOFF_PORT", ""),
    ],
)
def test_an_unknown_variable_is_named_without_its_value_before_any_error(monkeypatch, name, hint):
    monkeypatch.setenv(name, "hunter2")
    done = mmhandoff("encoder")
    warning = f"mmhandoff: warning: the variable {name} is unknown and has no effect{hint}"
    assert done.err.splitlines()[0] == warning
    assert ("Missing option" in done.err, "hunter2" in done.words) == (True, False)


def test_a_json_log_gets_the_warning_as_json_and_the_command_goes_on(monkeypatch):
    monkeypatch.setattr("mmhandoff.cli.services._serve", lambda *_: print("served"))
    monkeypatch.setenv("MMHANDOFF_NONSENSE", "1")
    done = mmhandoff("prefill", "--model=m", "--log-format=json")
    record = json.loads(done.err)
    assert (done.out, record["level"], record["service"]) == ("served\n", "warning", "prefill")
    assert "MMHANDOFF_NONSENSE" in record["message"]


def test_a_service_that_a_command_starts_does_not_repeat_the_warning():
    command = [sys.executable, "-m", "mmhandoff.cli.child", "prefill"]
    environment = os.environ | {"MMHANDOFF_NONSENSE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as child:
        said = child.stderr.read()
    assert ("Missing option" in said, "NONSENSE" in said) == (True, False)


def test_variables_of_other_commands_and_of_kubernetes_services_get_no_warning():
    links = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "50051",
        "SERVICE_PORT_GRPC": "50051",
        "PORT": "tcp://10.0.0.1:50051",
        "PORT_50051_TCP": "tcp://10.0.0.1:50051",
        "PORT_50051_TCP_ADDR": "10.0.0.1",
    }
    links |= {f"ENCODER_{name}": value for name, value in links.items()}
    others = {"API_KEY": "k", "NAMESPACE": "n", "CACHE_BYTES": "1", "ENCODER": "e:1"}
    assert settings_of("prefill", MODEL="m", **links, **others).model == "m"
