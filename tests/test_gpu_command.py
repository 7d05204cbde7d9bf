"""What `make test-gpu` refuses, and how it reports."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.gpu import __main__ as command
from tests.gpu import checkout, machine, table, transfer
from tests.support.services import ROOT


def test_every_package_that_is_missing_is_named_before_anything_runs():
    done = subprocess.run(
        [sys.executable, "-S", "-m", "tests.gpu"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr.split()[-2:]) == (
        1,
        "",
        ["lacks:", "packaging"],
    )
    absent, old = checkout.lacking(["numpy>=99", "pytest", "no-such-package>=1"])
    assert absent == "no-such-package>=1"
    assert old.startswith("numpy>=99  # it has ")
    assert checkout.lacking() == []


@pytest.mark.parametrize(
    ("files", "is_seen"),
    [
        ({"dev/nvidia3": ""}, True),
        (
            {"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x0302"},
            True,
        ),
        (
            {"sys/bus/pci/devices/a/vendor": "0x1af4\n", "sys/bus/pci/devices/a/class": "0x0300"},
            False,
        ),
    ],
)
def test_a_gpu_is_seen_without_its_driver(tmp_path, files, is_seen):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert bool(machine.signs_of_a_gpu(tmp_path)) == is_seen


def test_a_gpu_that_torch_cannot_use_is_not_taken_for_a_cpu(monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(machine, "signs_of_a_gpu", lambda: ["/dev/nvidia0"])
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(SystemExit, match=r"nvidia0 shows a GPU.*the driver is too old"):
        machine.choose(None)
    assert machine.choose("cpu")[0] == "cpu"


@pytest.mark.parametrize(
    ("device", "ran_on", "note"),
    [
        ("cuda", "GPU", "2.00 ms (1.00 to 9.00), 4.00 x one copy"),
        ("cpu", "stand-in driver", "no figure: the host stood in for the device"),
    ],
)
def test_only_a_gpu_gives_figures(tmp_path, monkeypatch, device, ran_on, note):
    monkeypatch.setattr(machine, "DEVICE", device)
    monkeypatch.setenv(table.FILE, str(path := tmp_path / "rows"))
    table.add_timed("rows", [0.001, 0.009, 0.002], ("one copy", [0.0005]), uses_driver=True)
    assert table.read(path) == [("rows", ran_on, "passed", note)]


@pytest.mark.parametrize(("size", "has_room"), [(64 << 20, False), (2 << 30, True), (0, True)])
def test_a_small_dev_shm_is_done_without_and_the_table_says_so(
    tmp_path, monkeypatch, size, has_room
):
    usage = SimpleNamespace(total=size, free=size)
    monkeypatch.setattr(transfer.shutil, "disk_usage", lambda _: usage)
    folder, caveat = transfer.folder_for_slots(tmp_path)
    assert folder == ("/dev/shm" if has_room else str(tmp_path))
    assert ("/dev/shm is too small" in caveat) != has_room


def test_a_step_that_fails_or_hangs_is_reported(tmp_path):
    (tmp_path / "hangs.py").write_text("import time; time.sleep(600)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert command.run("hangs", environment, 0.5) == "it ran out of time"
    assert command.run("absent", environment, 60) == "it ended with 1"
