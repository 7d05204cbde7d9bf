"""The package as users get it, run from outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.oracle import TOLERANCE
from tests.support.services import ROOT

pytestmark = pytest.mark.slow


def run(*command, folder):
    return subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, cwd=folder
    )


def install(folder, *arguments):
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    done = run(
        sys.executable, "-m", "pip", "--python", python, "install", *arguments, folder=folder
    )
    assert done.returncode == 0, done.stderr
    return python.with_name("mmhandoff")


@pytest.fixture
def does_the_job(qwen, files, tmp_path):
    def check(command, *flags):
        (tmp_path / "request.json").write_text(json.dumps(files.mixed()))
        done = run(command, "run", "--requests=request.json", "--json", *flags, folder=tmp_path)
        assert done.returncode == 0, done.stderr
        expected = qwen.oracle.answer(files.mixed())
        assert json.loads(done.stdout)["token_ids"] == expected.token_ids
        assert json.loads(done.stdout)["logprobs"] == pytest.approx(
            expected.logprobs, abs=TOLERANCE
        )

    return check


def test_a_wheel_without_extras_is_a_client_and_names_the_extra_for_more(
    qwen_services, does_the_job, tmp_path
):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=tmp_path).check_returncode()
    command = install(tmp_path, *tmp_path.glob("mmhandoff-*.whl"))
    [package] = tmp_path.glob("venv/lib/*/site-packages/mmhandoff")
    assert not (package.parent / "torch").exists()
    assert not (package / "__init__.py").exists()
    assert len(list(package.glob("*/py.typed"))) == 11
    assert (package / "v1/handoff.proto").exists()
    assert run(command, "conformance", folder=tmp_path).stdout.endswith(" 0 failed, 0 skipped\n")

    does_the_job(command, *(f"--{name}={address}" for name, address in qwen_services.items()))
    for words in (["run", "x"], ["encoder", "--model=m", "--listen=127.0.0.1:0"]):
        done = run(command, *words, folder=tmp_path)
        assert done.returncode == 1
        assert done.stderr.count("\n") == 1
        assert done.stderr.endswith("install mmhandoff[transformers]\n")


def test_an_install_from_a_git_url_runs_both_services(qwen, does_the_job, tmp_path):
    # A repository of the working tree, so that uncommitted changes are what is tested.
    git = ["git", f"--git-dir={tmp_path}/source/.git", f"--work-tree={ROOT}"]
    run("git", "init", "source", folder=tmp_path).check_returncode()
    run(*git, "add", "--all", folder=ROOT).check_returncode()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, *author, "commit", "--message=test", folder=ROOT).check_returncode()
    command = install(tmp_path, "--no-deps", f"git+file://{tmp_path}/source")
    # torch takes minutes to install, so it is borrowed. The checkout's own .pth file is not read.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    code = "import mmhandoff; print(*mmhandoff.__path__)"
    found = run(command.with_name("python"), "-c", code, folder=tmp_path).stdout
    assert found.split() == [str(packages / "mmhandoff")]
    does_the_job(command, "--model", qwen.folder, "--device=cpu")
