"""What the command makes of its flags, with vLLM's own parser."""

import json
import subprocess

import pytest
import uvicorn
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.app import build_app

from mmhandoff.adapters.models.hub import model_folder
from mmhandoff.adapters.shared.launch import ServerSettings
from mmhandoff.adapters.vllm.serve import MIDDLEWARE, parsers, with_handoff
from mmhandoff.cli.engine_servers import Flags
from mmhandoff.cli.main import app
from mmhandoff.cli.options import DEFAULT_MODEL
from tests.support import services
from tests.support.refusals import refused
from tests.vllm.served import plain_line

SETTINGS = ServerSettings(encoder=("127.0.0.1:50051",))


def parse(*words):
    return with_handoff(list(map(str, words)), SETTINGS)


def run(*words):
    command = [services.MMHANDOFF, "vllm", "serve", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_is_the_plain_line_of_the_manual(checkpoint):
    ours, plain = parse(checkpoint), parsers()[0].parse_args(["serve", *plain_line(checkpoint)])
    plain.ec_transfer_config.engine_id = ours.ec_transfer_config.engine_id  # it is random
    plain.model, plain.served_model_name = plain.model_tag, [plain.model_tag]  # as vLLM goes on to
    assert vars(ours) == vars(plain)


def test_none_of_our_flags_is_one_of_vllms():
    theirs = {flag for action in parsers()[1]._actions for flag in action.option_strings}
    names = [name.replace("_", "-") for name in vars(Flags())]
    assert "--max-model-len" in theirs
    assert theirs.isdisjoint(f"--{no}{name}" for name in names for no in ("", "no-"))


def test_our_flags_reach_the_connector_from_among_vllms(checkpoint, monkeypatch):
    started = []
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # so that it is unset afterwards
    monkeypatch.setattr(ServeSubcommand, "cmd", started.append)
    words = ["serve", "--encoder=a:1", str(checkpoint), "-tp", "2", "--encoder", "b:2"]
    words += ["--tls-ca", "ca.pem", "-cc.mode=0", "--token-file=token", "--compatible-digest=d"]
    app(["vllm", *words], standalone_mode=False)
    [args] = started
    assert (args.tensor_parallel_size, args.compilation_config.mode) == (2, 0)
    assert args.ec_transfer_config.ec_connector_extra_config == {
        "encoder": ["a:1", "b:2"],
        "tls_ca": "ca.pem",
        "token_file": "token",
        "compatible_digest": ["d"],
    }


def test_the_operators_flags_merge_with_ours(checkpoint, tmp_path):
    config = {"model": str(checkpoint), "middleware": "their.Own", "served-model-name": ["a", "b"]}
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    args = parse("--config", path, "--hf-overrides.text_config.rms_norm_eps", "0.5", "-O0")
    assert args.hf_overrides == {
        "architectures": ["HandoffQwen3VLForConditionalGeneration"],
        "text_config": {"rms_norm_eps": 0.5},
    }
    assert (args.middleware, args.served_model_name) == ([MIDDLEWARE, "their.Own"], ["a", "b"])
    assert (args.model_tag, int(args.optimization_level)) == (str(checkpoint), 0)


def test_a_hub_name_is_served_under_that_name():
    args = parse(DEFAULT_MODEL)
    assert args.model_tag == str(model_folder(DEFAULT_MODEL))
    assert args.served_model_name == [DEFAULT_MODEL]
    with refused("setting.invalid", "--download-dir"):
        parse(DEFAULT_MODEL, "--download-dir=elsewhere")


@pytest.mark.parametrize(
    "flag",
    [
        "--chat-template={{messages}}",
        "--chat-template-content-format=string",
        '--media-io-kwargs={"video": {"num_frames": 4}}',
        "--allowed-local-media-path=media",
        "--enable-scale-out",
        "--tokens-only",
        "--grpc",
        "--runner=pooling",
        "--tokenizer=another",
        "--tokenizer-mode=mistral",
        "--skip-tokenizer-init",
        "--enable-tower-connector-lora",
        '--ec-transfer-config={"ec_connector": "Other", "ec_role": "ec_consumer"}',
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(checkpoint, flag):
    with refused("setting.invalid", flag.partition("=")[0]):
        parse(checkpoint, flag)


def test_the_plain_line_does_not_listen_with_such_a_flag(checkpoint, capfd):
    args = parsers()[0].parse_args(["serve", *plain_line(checkpoint), "--enable-scale-out"])
    with pytest.raises(SystemExit):
        uvicorn.run(build_app(args, ("generate",)), host="127.0.0.1", port=0)
    assert "--enable-scale-out cannot be used" in capfd.readouterr().err


def test_help_shows_our_flags_and_then_vllms():
    assert "--encoder" in run("--help").stdout
    assert "--max-model-len" in run("--help=max-model-len").stdout


def test_a_mistake_ends_the_command_with_its_cause_before_a_model_loads(checkpoint):
    assert "give --encoder" in run(checkpoint).stderr
    words = ["--encoder=127.0.0.1:50051", "--host=127.0.0.1", "--port=0", "--max-model-len=64"]
    ended = run(checkpoint, *words, "--video-pruning-rate=0.5")
    assert ended.returncode == 1
    assert "engine.pruning_enabled" in ended.stderr.splitlines()[-1]
