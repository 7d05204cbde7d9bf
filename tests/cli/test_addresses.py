"""`--encoder` and `--prefill`, repeated or from their variables."""

import asyncio
import json
from contextlib import contextmanager

import pytest

from mmhandoff.cli import dynamo, options
from tests.support import services
from tests.support.services import encoder_here, free_address, prefill_here
from tests.tools.command import mmhandoff

BOTH = {"ENCODER": "e:1 e:2", "PREFILL": "p:1 p:2"}
LISTS = {"encoder": ["e:1", "e:2"], "prefill": ["p:1", "p:2"]}


class Reached(Exception):
    """Ends a command where it would begin to use its addresses."""


def addresses_of(monkeypatch, command, variables):
    @contextmanager
    def reached(self, *needed, log_format=None):
        raise Reached(self.addresses())
        yield

    def serve(self, role, *parsers, **addresses):
        raise Reached(addresses)

    monkeypatch.setattr(options.EncoderService, "reached", reached)
    monkeypatch.setattr(dynamo.Worker, "serve", serve)
    monkeypatch.setattr("mmhandoff.server.telemetry.start_logging", lambda *_: None)
    for name, value in variables.items():
        monkeypatch.setenv(f"MMHANDOFF_{name}", value)
    with pytest.raises(Reached) as caught:
        mmhandoff(*command.split())
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run x", ["encoder", "prefill"]),
        ("serve --listen 127.0.0.1:0", ["encoder", "prefill"]),
        ("check --model m --device cpu", ["encoder", "prefill"]),
        ("encode x -o out", ["encoder"]),
        ("dynamo encode", ["encoder"]),
        ("dynamo generate", ["prefill"]),
    ],
)
def test_every_command_takes_lists_and_a_flag_wins(monkeypatch, tmp_path, command, names):
    monkeypatch.chdir(tmp_path)
    flags = "".join(f" --{name} {address}" for name in names for address in LISTS[name])
    expected = {name: LISTS[name] for name in names}
    assert addresses_of(monkeypatch, command + flags, dict.fromkeys(BOTH, "other:1")) == expected


@pytest.mark.parametrize(
    ("command", "variables", "expected"),
    [
        ("dynamo encode", {}, {"encoder": ["127.0.0.1:50051"]}),
        ("dynamo generate", {}, {"prefill": ["127.0.0.1:50052"]}),
        ("dynamo encode", BOTH, {"encoder": LISTS["encoder"]}),
        ("dynamo generate", BOTH, {"prefill": LISTS["prefill"]}),
        ("run x", BOTH, {"encoder": None, "prefill": None}),
    ],
)
def test_only_the_workers_take_addresses_from_variables(monkeypatch, command, variables, expected):
    assert addresses_of(monkeypatch, command, variables) == expected


async def test_run_passes_over_what_is_not_there(rig):
    async with encoder_here(rig.encoder) as encoder, prefill_here(rig.engine) as prefill:
        flags = [f"--encoder={free_address()}", f"--encoder={encoder}"]
        flags += [f"--prefill={prefill}", f"--prefill={free_address()}"]
        done = await asyncio.to_thread(mmhandoff, "run", *flags, "--max-tokens=8", "--json", "x")
    assert tuple(done.json["token_ids"]) == rig.expected()


async def test_check_gives_each_prefill_service_its_own_verdict(qwen, files):
    engines = [qwen.new_engine(chunk_tokens=size, prefix_cache_bytes=1 << 26) for size in (16, 32)]
    async with services.here(qwen.encoder, engines[0]) as client, prefill_here(engines[1]) as other:
        prefills = [client.addresses["prefill"], other]
        flags = [
            f"--encoder={client.addresses['encoder']}",
            *(f"--prefill={at}" for at in prefills),
        ]
        words = "check", "--model", qwen.folder, "--image", files.picture(), "--json", *flags
        done = await asyncio.to_thread(mmhandoff, *words)
    reports = list(map(json.loads, done.out.splitlines()))
    assert [(each["prefill"], each["chunk_tokens"], each["verdict"]) for each in reports] == [
        (prefills[0], 16, "passed"),
        (prefills[1], 32, "passed"),
    ]
    assert not any("reused" in note for r in reports for c in r["cases"] for note in c["notes"])
