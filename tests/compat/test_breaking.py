"""`make breaking`, which `make lint` runs, on edited copies of the schema."""

import subprocess
from operator import methodcaller

import pytest

from tests.compat import schemas
from tests.support.services import ROOT


def breaking(folder, change, *variables):
    command = [
        "make",
        "--old-file=.venv/.ready",
        "breaking",
        f"BIN={schemas.BUF.parent}",
        *variables,
    ]
    command.append(f"SCHEMA={schemas.copy(folder, change)}")
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ("string cache_salt = 4;", "reserved 4;", "cache_salt"),
        ("optional sint64 delta", "sint64 delta", "delta"),
        ("optional double timestamp", "optional float timestamp", "timestamp"),
        ("repeated Span runs", "repeated Span stretches", "stretches"),
        ("rpc Renew(", "rpc Extend(", "Renew"),
    ],
)
def test_a_breaking_edit_fails(tmp_path, before, after, named):
    done = breaking(tmp_path, lambda text: text.replace(before, after))
    assert done.returncode != 0
    assert f'"{named}"' in done.stdout


def test_break_takes_back_only_what_was_never_released(tmp_path_factory):
    # Stands for a snapshot that has recorded additions since the last release.
    image = tmp_path_factory.mktemp("image") / "image.binpb"
    extended = schemas.copy(tmp_path_factory.mktemp("extended"), schemas.extend)
    subprocess.run([schemas.BUF, "build", extended, "--output", image], check=True)

    def status(removed, *variables):
        change, variables = methodcaller("replace", removed, ""), [f"IMAGE={image}", *variables]
        return breaking(tmp_path_factory.mktemp("schema"), change, *variables).returncode

    assert status("") != 0
    assert status("", "BREAK=1") == 0
    assert status("bool return_early = 3;", "BREAK=1") != 0


def test_additions_pass(tmp_path):
    done = breaking(tmp_path, schemas.extend)
    assert done.returncode == 0, done.stdout


def test_lint_runs_it():
    planned = subprocess.run(["make", "--dry-run", "lint"], capture_output=True, cwd=ROOT)
    assert b"buf breaking proto --against proto/image.binpb" in planned.stdout


def test_the_image_has_every_field_and_call_so_that_each_is_guarded():
    # Whatever the schema has that the image lacks is a removal, seen from the other side.
    command = [schemas.BUF, "breaking", "image.binpb", "--against", "."]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "proto")
    assert done.returncode == 0, f"run `make snapshots`:\n{done.stdout}{done.stderr}"
