"""For a plain checkout: the packages that it needs, and what stands for installing mmhandoff."""

import os
import sys
from importlib import metadata
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

_OF_TESTS = ("pytest", "pytest-asyncio>=0.26", "pytest-timeout", "hypothesis", "trl")
_UNUSED = ("opentelemetry-exporter-", "num2words")  # for traces, and for SmolVLM
# Only chat templates are read from the first. The others' needs depend on how they were built.
_TAKEN_ALONE = ("trl", "torch", "torchvision")


def lacking(wanted=("mmhandoff[transformers,cuda]", *_OF_TESTS)):
    """Each requirement that is not met, and likewise the needs of those that are."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return ["packaging"]
    found, seen = {}, set()

    def visit(text, extras=("",)):
        need = Requirement(text)
        applies = not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras)
        if not applies or need.name.startswith(_UNUSED) or text in seen:
            return
        seen.add(text)
        if need.name == "mmhandoff":
            own = PROJECT["project"]
            for group in [own["dependencies"], *map(own["optional-dependencies"].get, need.extras)]:
                for each in group:
                    visit(each)
            return
        try:
            installed = metadata.distribution(need.name)
        except metadata.PackageNotFoundError:
            found.setdefault(need.name, f"{need.name}{need.specifier}")
            return
        if not need.specifier.contains(installed.version, prereleases=True):
            found[need.name] = f"{need.name}{need.specifier}  # it has {installed.version}"
        elif need.name not in _TAKEN_ALONE:
            for each in installed.requires or ():
                visit(each, ("", *need.extras))

    for text in wanted:
        visit(text)
    return sorted(found.values())


def environment_for(folder):
    """Writes mmhandoff's metadata and command to `folder`. They come before any installed ones."""
    own = PROJECT["project"]
    (described := folder / f"mmhandoff-{own['version']}.dist-info").mkdir()
    (described / "METADATA").write_text(f"Name: mmhandoff\nVersion: {own['version']}\n")
    (described / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in own["entry-points"].items()
        )
    )
    module, function = own["scripts"]["mmhandoff"].split(":")
    (command := folder / "command").write_text(
        f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n"
    )
    command.chmod(0o755)
    sources = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["sources"]
    path = [folder, *(ROOT / each for each in sources), ROOT, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a machine's image may have any
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TESTED_COMMAND": str(command),
        "HF_HUB_OFFLINE": "1",
        "GRPC_ENABLE_FORK_SUPPORT": "0",  # as in mmhandoff.cli.main
        "NVIDIA_TF32_OVERRIDE": "0",  # float32 is held to the CPU's
    }
