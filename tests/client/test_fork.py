"""The SDK in a forked child. Each scenario is a program of its own, in forking.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.rig import Rig

# gRPC's own handlers can abort such a child, so these turn them off, as the docs say to.
IN_MID_CALL = ("during_calls", "again_and_again", "with_an_async_client")


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("fork"))
    with rig.process("encoder") as encoder, rig.process("prefill") as prefill:
        yield encoder.address, prefill.address


@pytest.mark.parametrize(
    ("scenario", "outcomes"),
    [
        ("before_any_call", ["answered"]),
        ("after_closing", ["answered"] * 10),
        ("beside_another_user_of_grpc", ["rpc.forked"]),
        ("after_a_call", ["rpc.forked", "rpc.forked", "answered"]),
        ("during_calls", ["rpc.forked"] * 6),
        ("again_and_again", []),
        ("with_an_async_client", ["rpc.forked"] * 3),
        ("by_other_means", ["rpc.forked", "answered", "answered", "answered"]),
    ],
)
def test_a_child_is_answered_or_told_why_not(addresses, scenario, outcomes):
    environment = dict(os.environ, GRPC_VERBOSITY="error")  # its handlers report what they do
    if scenario not in IN_MID_CALL:
        del environment["GRPC_ENABLE_FORK_SUPPORT"]  # which a user has not set
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("forking.py"), scenario, *addresses],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", outcomes)
