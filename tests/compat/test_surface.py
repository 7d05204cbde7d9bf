"""Python names and signatures, commands, flags, variables, extras and rule ids stay as they are."""

from typing import Protocol

import pytest
import typer

from mmhandoff.adapters.vllm import architectures, plugin, serve, target
from tests.compat import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_public_is_removed_or_changed(current):
    assert surface.breaks_of(current) == []


def test_only_what_was_never_released_can_be_taken_back(current, tmp_path, monkeypatch):
    (path := tmp_path / "surface.txt").write_text("mmhandoff.core.unreleased: function\n")
    monkeypatch.setattr(surface, "PATH", path)
    assert len(surface.breaks_of(current)) == 1
    assert surface.breaks_of(current, take_back=True) == []
    less = {name: fact for name, fact in current.items() if name != "mmhandoff.core.check"}
    assert surface.breaks_of(less, take_back=True) == [
        "mmhandoff.core.check was function, and is now gone"
    ]


def test_the_import_paths_that_stored_vllm_settings_name_stay():
    assert target.CONNECTOR_MODULE == "mmhandoff.adapters.vllm.connector"
    assert target.WORKER_EXTENSION == "mmhandoff.adapters.vllm.connector.WorkerExtension"
    assert serve.MIDDLEWARE == "mmhandoff.adapters.vllm.middleware.HandoffMiddleware"
    assert plugin.TOKENIZER_MODE == "mmhandoff"
    assert set(architectures.ARCHITECTURES.values()) >= {
        f"Handoff{name}ForConditionalGeneration"
        for name in ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "SmolVLM")
    }


def test_everything_public_is_recorded(current):
    unrecorded = sorted(current.items() - surface.recorded().items())
    assert unrecorded == [], "if these are meant to stay for good, run `make snapshots`"


def function(text):
    return surface.describe("f", eval(f"lambda {text}: None"))


@pytest.mark.parametrize(
    ("after", "is_broken"),
    [
        ("a, b=1, *, c=2, d=None", False),
        ("a, b=1, d=None, *, c=2", False),
        ("a=0, b=1, *, c=2", False),
        ("a, b=1", True),
        ("renamed, b=1, *, c=2", True),
        ("a, d=None, b=1, *, c=2", True),
        ("a, *, b=1, c=2", True),
        ("a, b=5, *, c=2", True),
        ("a, b, *, c=2", True),
        ("a, b=1, *, c=2, d", True),
    ],
)
def test_a_change_of_signature_is_judged_by_its_effect_on_callers(after, is_broken):
    assert bool(surface.breaks(function("a, b=1, *, c=2"), function(after))) == is_broken


def test_a_protocol_cannot_ask_more_of_those_who_implement_it():
    class Before(Protocol):
        def run(self): ...

    class After(Protocol):
        size: int

        def run(self, hint=None): ...
        def close(self): ...

    found = surface.breaks(surface.describe("P", Before), surface.describe("P", After))
    assert sorted(line.split()[0] for line in found) == ["P.close", "P.run(hint)", "P.size"]


@pytest.mark.parametrize(
    ("option", "named"),
    [
        (typer.Option(1, "--size", "-s", envvar="SIZE"), None),
        (typer.Option(2, "--size", envvar="SIZE"), "default 2"),
        (typer.Option(1, "--length", envvar="SIZE"), "c(--size) was"),
        (typer.Option(1, "--size", envvar="LENGTH"), "reads SIZE"),
        (typer.Option(..., "--size", envvar="SIZE"), "required"),
    ],
)
def test_a_flag_keeps_its_name_its_default_and_its_variable(option, named):
    def described(option):
        def command(size: int = option): ...

        app = typer.Typer(add_completion=False)
        app.command()(command)
        return surface.describe_command("c", typer.main.get_command(app))

    found = surface.breaks(described(typer.Option(1, envvar="SIZE")), described(option))
    assert named in found[0] if named else found == []
