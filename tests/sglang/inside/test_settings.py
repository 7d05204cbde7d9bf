"""What is refused before any engine starts, with SGLang's own arguments and parser."""

import argparse
import json
import os
import signal
import threading
from importlib.metadata import requires
from unittest.mock import patch

import pytest
from packaging.requirements import Requirement
from sglang.srt.server_args import ServerArgs

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.sglang import engine_args
from mmhandoff.adapters.sglang.engine import SglangEngine, environment
from mmhandoff.adapters.sglang.serve import with_handoff
from mmhandoff.cli.engine_servers import Flags
from mmhandoff.core import Limits
from tests.support import tiny_models
from tests.support.refusals import refused


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.build(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(autouse=True)
def environment_is_put_back():
    with patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        ({"no_such_thing": 1}, "no_such_thing"),
        ({"max_total_tokens": "4096"}, "max_total_tokens cannot be '4096'"),
        ({"tp_size": [2]}, "tp_size cannot be [2]"),
        ({"disable_radix_cache": "false"}, "Expected `bool`"),
        ({"revision": "v2"}, "give its folder"),
        ({"model_path": "other"}, "name the model once"),
        ({"incremental_streaming_output": False}, "cannot be set"),
        ({"language_model_only": True}, "no mRoPE"),
        ({"rl_on_policy_target": "fsdp"}, "positions of text"),
        ({"model_impl": "transformers"}, "SGLang's own models"),
    ],
)
def test_bad_engine_arguments_are_named(folder, given, phrase):
    with refused("setting.invalid", phrase):
        SglangEngine(Backend(name="tiny", folder=folder, limits=Limits(), engine_args=given))


def test_well_typed_engine_arguments_reach_sglang_as_they_were_given(folder):
    given = {
        "watchdog_timeout": 60,  # it is declared as a float
        "context_length": None,
        "lora_paths": ["adapter"],
        "model_loader_extra_config": {"enable_multithread_load": False},
    }
    with (
        patch("mmhandoff.adapters.sglang.engine.EngineThread", side_effect=OSError) as start,
        refused("model.unloadable"),
    ):
        backend = Backend(
            name="tiny", folder=folder, limits=Limits(), device="cpu", engine_args=given
        )
        SglangEngine(backend)
    [arguments] = start.call_args.args
    assert {name: arguments[name] for name in given} == given


def test_a_process_that_fails_while_starting_ends_the_start(folder):
    released, handler = threading.Event(), signal.getsignal(signal.SIGQUIT)
    wakeup = signal.set_wakeup_fd(-1)  # or an earlier engine's handler would kill this process

    def start_with_a_rank_that_never_exits(**_):
        os.kill(os.getpid(), signal.SIGQUIT)
        released.wait(30)
        raise TimeoutError

    try:
        with (
            patch("sglang.Engine", start_with_a_rank_that_never_exits),
            refused("model.unloadable", "in the log above"),
        ):
            SglangEngine(Backend(name="tiny", folder=folder, limits=Limits(), device="cpu"))
    finally:
        released.set()
        signal.signal(signal.SIGQUIT, handler)
        signal.set_wakeup_fd(wakeup)


@pytest.mark.parametrize(("given", "has_file"), [({"tp_size": 2}, True), ({"dp_size": 2}, False)])
def test_replicas_are_not_given_one_file_to_meet_in(tmp_path, given, has_file):
    names = {name for group in environment(tmp_path, given) for name in group}
    assert "SGLANG_HOST_IP" in names
    assert ("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE" in names) == has_file


def test_a_type_that_is_not_proven_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3"}))
    with refused("model.unsupported", "'gemma3' is not served on SGLang", "qwen3_vl"):
        engine_args(tmp_path)


def test_another_package_of_processors_is_not_replaced(folder):
    os.environ["SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"] = "theirs"
    with refused("setting.invalid", "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"):
        engine_args(folder)


def test_the_command_takes_the_model_and_flags_as_sglang_does(folder, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"model-path: {folder}\ntp-size: 2\n")
    for words in ([folder, "--tp", 2], ["--tp=2", "--model-path", folder], ["--config", config]):
        args = with_handoff(list(map(str, words)))
        assert (args.model_path, args.served_model_name) == (str(folder), str(folder))
        assert args.tp_size == 2


@pytest.mark.parametrize(
    "words",
    [
        ["--chat-template", "chatml"],
        ["--tokenizer-worker-num", "2"],
        ["--tokenizer-path", "other"],
        ["--allowed-local-media-paths", "/data"],
        ["--skip-tokenizer-init"],
        ["--language-only"],
        ["--enable-token-space-processor"],
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(folder, words):
    with refused("setting.invalid", f"{words[0]} cannot be used with an encoder"):
        with_handoff([str(folder), *words])


def test_none_of_our_flags_is_one_of_sglangs():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    theirs = {flag for action in parser._actions for flag in action.option_strings}
    names = [name.replace("_", "-") for name in vars(Flags())]
    assert "--context-length" in theirs
    assert theirs.isdisjoint(f"--{no}{name}" for name in names for no in ("", "no-"))


def test_the_extra_asks_for_no_release_that_sglang_rules_out():
    def wanted(name, extra):
        every = map(Requirement, requires(name))
        return [each for each in every if not each.marker or each.marker.evaluate({"extra": extra})]

    def conflicts(extra):
        """Ours are all lower bounds."""
        theirs = {each.name: each.specifier for each in wanted("sglang", "")}
        return [
            each.name
            for each in wanted("mmhandoff", extra)
            for least in each.specifier
            for bound in theirs.get(each.name, ())
            if (bound.operator == "==" and bound.version not in least)
            or (bound.operator == "<" and least.version not in bound)
        ]

    assert (conflicts("sglang"), conflicts("server")) == ([], ["pillow"])
