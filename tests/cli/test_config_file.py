"""`--config FILE`, and sizes with units wherever a number of bytes is given."""

import json
import re
from dataclasses import fields

import pytest

from mmhandoff.cli.sizes import format_size, parse_size
from mmhandoff.client import Client
from mmhandoff.core.defaults import Default
from tests.cli.settings_seen import settings_of, usage_error
from tests.support.services import MMHANDOFF, ROOT, Process
from tests.tools.command import mmhandoff

FILE = """\
# The prefill service
model: org/café
max-held-bytes: 4GiB
max_runs: 7
reserve-seconds: 0.5
shm-dir: /rows
nixl: true
transport: grpc
allow-encoder:
  - 10.4.0.0/16
  - unix:/run/an encoder
compatible-digest: abc
engine-args:
  enforce_eager: true
"""
FLAGS = [
    *("--model=org/café", "--max-held-bytes=4294967296", "--max-runs=7", "--reserve-seconds=.5"),
    *("--shm-dir=/rows", "--nixl", "--transport=grpc", "--allow-encoder=10.4.0.0/16"),
    *("--allow-encoder=unix:/run/an encoder", "--compatible-digest=abc"),
    '--engine-args={"enforce_eager": true}',
]


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "my.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config={path}"

    return write


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{FILE.rstrip()}",
        FILE.replace("\n", "  # why\n"),
        FILE.replace("\n", " \t\n"),
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "document marker", "comments", "trailing tabs"],
)
def test_a_file_gives_what_the_same_flags_give(config, content):
    assert settings_of("prefill", config(content)) == settings_of("prefill", *FLAGS)


def test_a_flag_beats_a_variable_which_beats_the_file_which_beats_the_default(config):
    file = config("model: m\nmax-requests: 1\nmax-items: 1\nmax-runs: 1\nallow-encoder: [a, b]")
    words = "prefill", "--max-requests=3", "--allow-encoder=c", file
    found = settings_of(*words, MAX_REQUESTS="2", MAX_ITEMS="2")
    assert (found.max_requests, found.limits.max_items, found.limits.max_runs) == (3, 2, 1)
    assert (found.allow_encoder, found.drain_seconds) == (("c",), 25)


def test_a_switch_can_be_turned_off_in_the_file_and_on_again_by_its_flag(config):
    file = config("model: m\nshared-memory: no")
    assert not settings_of("encoder", file).shared_memory
    assert settings_of("encoder", file, "--shared-memory").shared_memory


def test_a_value_in_the_file_counts_as_given_even_if_it_is_the_default(config):
    assert isinstance(settings_of("prefill", config("model: m")).chunk_tokens, Default)
    given = settings_of("prefill", config("model: m\nchunk-tokens: 512")).chunk_tokens
    assert (given, isinstance(given, Default)) == (512, False)


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "{}"])
def test_a_file_with_no_keys_sets_nothing(config, content):
    assert settings_of("encoder", "--model=m", config(content)) == settings_of(
        "encoder", "--model=m"
    )
    assert "Missing option '--model'" in usage_error("encoder", config(content))


@pytest.mark.parametrize("text", ["1.10", "no", "010", "12:30", "1e10", "0x1F", "2026-01-02"])
def test_text_stays_as_it_was_typed(config, text):
    found = settings_of("prefill", config(f"model: {text}\ncompatible-digest:\n- {text}"))
    assert (found.model, found.compatible_digest) == (text, (text,))


def test_a_quoted_value_may_hold_a_comma(config):
    found = settings_of("prefill", config("model: m\nallow-encoder: 'unix:/a,b'"))
    assert found.allow_encoder == ("unix:/a,b",)


@pytest.mark.parametrize("style", [">", "|", ">-"])
def test_a_value_on_a_line_of_its_own_has_no_line_end(config, style):
    assert settings_of("prefill", config(f"model: {style}\n  org/name\n")).model == "org/name"


def test_a_number_is_read_as_its_flag_reads_it(config):
    assert settings_of("prefill", config("model: m\nmax-requests: 010")).max_requests == 10


@pytest.mark.parametrize(
    "text",
    [
        "\n  a: 1.0e-5\n  b: [False, null, 3]\n  c: {d: '010', e: fp8}",
        '{"a": 1e-5, "b": [false, null, 3], "c": {"d": "010", "e": "fp8"}}',
        """'{"a": 1e-5, "b": [false, null, 3], "c": {"d": "010", "e": "fp8"}}'""",
    ],
    ids=["mapping", "JSON", "JSON in a string"],
)
def test_engine_arguments_keep_their_types(config, text):
    found = settings_of("prefill", config(f"model: m\nengine-args: {text}"))
    expected = {"a": 1e-5, "b": [False, None, 3], "c": {"d": "010", "e": "fp8"}}
    assert repr(json.loads(found.engine_args)) == repr(expected)


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("max-held-byte: 1", "unknown key 'max-held-byte'; did you mean 'max-held-bytes'?"),
        ("--nixl: true", "unknown key '--nixl'; did you mean 'nixl'?"),
        ("tls-crl: x", "unknown key 'tls-crl'"),
        ("config: other.yaml", "unknown key 'config'"),
        ("no-nixl: true", "unknown key 'no-nixl'; write 'nixl: false'"),
        ("cache-bytes: 1", "it is a setting of `mmhandoff encoder`"),
        ("max-items: 2", "the key 'max-items' is given twice"),
        ("max_items: 2", "the key 'max_items' is given twice"),
        ("engine-args: {a: 1, a: 2}", "the key 'a' is given twice"),
        ("max-runs: 0", "max-runs: 0 is not a positive number"),
        ("max-runs: [1]", "max-runs takes one value, not a list"),
        ("allow-encoder: [{a: b}]", "takes a value or a list of values, not a mapping"),
        ("compatible-digest: a, b", "write a list as [a, b], or quote one value"),
        ("allow-encoder: a,b", "write a list as [a, b], or quote one value"),
        ("engine-args: [a]", "engine-args takes a mapping, not a list"),
        ("token-file:", "token-file has no value; give one, or remove the key"),
        ("token-file: null", "token-file has no value; give one, or remove the key"),
        ("token-file: !x", "begins with '!'; put the value in quotes"),
        ("device: cpu\n  cuda", "runs on into the next line, which is indented"),
        ("[a]: b", "a key must be a name"),
        ("engine-args: @more.json", "; put the value in quotes"),
        ("listen: [::1]:50052", "; put the value in quotes"),
        *(
            (f"engine-args: {{a: {text}}}", "or write true, false or a plain number")
            for text in ("no", "010", "12:30")
        ),
    ],
)
def test_a_mistake_names_the_file_and_its_line(config, line, ending):
    error = usage_error("prefill", "--model=m", config(f"max-items: 1\n\n{line}\n"))
    assert "my.yaml, line 3: " in error
    assert error.endswith(ending)


@pytest.mark.parametrize(
    "line", ["max-runs: many", "max-runs: 1.5", "nixl: maybe", "transport: x", "max-held-bytes: 4G"]
)
def test_a_value_that_its_flag_would_refuse_names_its_key(config, line):
    error = usage_error("prefill", "--model=m", config(line))
    assert f"my.yaml, line 1: {line.split()[0]} " in error


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("- model: m", "line 1: expected flag names with values"),
        ("model=m\nnixl=true", "line 1: expected flag names with values"),
        ("engine-args:\n\ta: 1", "; indent with spaces, not tabs"),
        ("```yaml\nmodel: m\n```", "; remove the code fence"),
        ("model:\xa0m\nnixl: true", "; replace the no-break space"),
        ("nixl: true\nmodel:\xa0m\n", "; replace the no-break space"),
        ("model: m\nmax-requests:64\n", "; put a space after the key's colon"),
        ("max-requests:64\nmodel: m\n", "; put a space after the key's colon"),
        ("model: m\n---\nmodel: n", "line 2: this is not valid YAML"),
        ("model: café".encode("cp1252"), "0xe9 is not UTF-8"),
        ("model: \0", "characters are not allowed"),
        ("engine-args: &a {b: *a}", "nested too deeply"),
    ],
)
def test_a_file_that_is_no_mapping_is_refused_by_name(config, content, phrase):
    error = usage_error("prefill", config(content))
    assert "my.yaml" in error
    assert phrase in error


def test_a_missing_file_is_named():
    assert "cannot read 'no.yaml': No such file" in usage_error("encoder", "--config=no.yaml")


def test_a_broken_line_is_not_quoted_since_it_may_hold_a_key(config):
    error = usage_error("serve", config('api-key: "hunter2\n'))
    assert ("from line 1" in error, "hunter2" in error) == (True, False)


def test_serve_takes_a_file_too(config, monkeypatch):
    def try_settings(settings):
        raise LookupError(settings.api_key, settings.max_body_bytes)

    monkeypatch.setattr("mmhandoff.server.telemetry.start_logging", lambda *_: None)
    monkeypatch.setattr("mmhandoff.server.gateway.service.try_settings", try_settings)
    with pytest.raises(LookupError) as caught:
        settings_of("serve", config("api-key: [007, 1e3]\nmax-body-bytes: 1MB"))
    assert caught.value.args == (("007", "1e3"), 10**6)


def test_a_variable_beats_the_file_for_the_services_that_serve_starts(config, monkeypatch):
    def local_services(model, flags):
        raise LookupError(flags["prefill"])  # the services read the variables themselves

    monkeypatch.setattr("mmhandoff.server.telemetry.start_logging", lambda *_: None)
    monkeypatch.setattr("mmhandoff.cli.options.local_services", local_services)
    file = config("listen: 127.0.0.1:0\ndevice: cuda\ndtype: float16\nchunk-tokens: 8")
    with pytest.raises(LookupError) as caught:
        settings_of("serve", file, "--chunk-tokens=9", DEVICE="cpu", CHUNK_TOKENS="7")
    assert caught.value.args == (["--dtype=float16", "--chunk-tokens=9", "--log-format=text"],)


def test_the_manuals_file_is_valid(config):
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/settings.md").read_text(), re.DOTALL)[1]
    assert settings_of("prefill", config(text)).max_held_bytes == 8 << 30


def test_a_service_runs_on_a_file_alone(rig, config):
    file = config(
        f"model: {rig.folder}\nlisten: 127.0.0.1:0\nengine: synthetic\nmax-media-bytes: 1.5MiB"
    )
    with (
        Process([MMHANDOFF, "encoder", file], PYTHONPATH=f"{rig.folder}:{ROOT}") as encoder,
        Client(encoder=encoder.address) as client,
    ):
        assert client.encoder_info().info.limits["max_media_bytes"] == 3 << 19


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 4 << 30) for text in ("4294967296", "4GiB", "4Gi", "4 GiB", "4gib", "4096MiB")),
        *((text, 1000) for text in ("1_000", "+1000", " 1000 ", "1000B", "1kB", "1KB", ".001MB")),
        ("1.5GB", 1_500_000_000),
        ("8.2MB", 8_200_000),  # a float makes this 8199999
        ("0.1KiB", 102),
        ("2TiB", 2 << 40),
    ],
)
def test_a_size_may_have_a_unit(text, size):
    assert parse_size(text) == parse_size(format_size(size)) == size


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("4G", "write 4GiB for powers of 1024, or 4GB for powers of 1000"),
        ("512m", "write 512MiB for"),
        *((text, "is not a size") for text in ("1.5", "1,5GB", "1,024", "GiB", "4XB", "-1GiB", "")),
        ("0GiB", "not a positive number"),
        ("-1", "not a positive number"),
    ],
)
def test_a_size_that_is_wrong_or_ambiguous_is_refused(text, phrase):
    assert phrase in usage_error("prefill", "--model=m", f"--max-held-bytes={text}")


@pytest.mark.parametrize("command", ["encoder", "prefill"])
def test_every_size_takes_a_unit_as_a_flag_a_variable_and_a_key(config, command):
    def sizes(settings):
        found = {each.name: getattr(settings, each.name) for each in fields(settings)}
        found |= {
            each.name: getattr(settings.limits, each.name) for each in fields(settings.limits)
        }
        return {name: found[name] for name in names}

    names = re.findall(r"--([\w-]+-bytes) SIZE", mmhandoff(command, "-h").out)
    names = [name.replace("-", "_") for name in names]
    flags = [f"--{name.replace('_', '-')}=3KiB" for name in names]
    file = config("".join(f"{name}: 3KiB\n" for name in names))
    variables = {name.upper(): "3KiB" for name in names}
    assert len(names) >= 4
    for words, given in [(flags, {}), ([file], {}), ([], variables)]:
        found = settings_of(command, "--model=m", *words, **given)
        assert sizes(found) == dict.fromkeys(names, 3072)
