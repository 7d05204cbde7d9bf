import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.images.files import TOOLS
from tests.support.services import ROOT

STORAGE = TOOLS / "storage"
# A container shares this machine's network.
BUILDAH = [
    *("env", "BUILDAH_ISOLATION=chroot", f"TMPDIR={STORAGE}", "buildah"),
    *(f"--root={STORAGE}/root", f"--runroot={STORAGE}/run"),
]


def buildah(*words):
    return subprocess.check_output([*BUILDAH, *map(str, words)], text=True).strip()


def pip_access():
    """Flags that let pip in the build reach what pip here reaches: its settings and their files."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    entries = re.findall(r"^(global|install|:env:)\.([\w-]+)=(.*)$", listing, re.MULTILINE)
    entries.sort(key=lambda entry: entry[0] == ":env:")
    settings = {name: " ".join(ast.literal_eval(value).split()) for _, name, value in entries}
    config = STORAGE / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{name} = {settings[name]}\n" for name in settings))

    paths = set()
    for word in " ".join(settings.values()).split():
        if word.startswith("file://"):  # an index, whose links lead to folders beside it
            paths.add(Path(word.removeprefix("file://")).parent)
        elif word.startswith("/"):
            paths.add(Path(word))
    volumes = [f"--volume={path}:{path}:ro" for path in sorted(paths) if path.exists()]
    return [f"--secret=id=pip,src={config}", *volumes]


class Image:
    def __init__(self, name, volumes=()):
        self.config = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        self._name, self._volumes = name, volumes

    def command(self, words, environment=(), volumes=()):
        """Runs `words` in a new container, as the image's own user and with its variables."""
        flags = [f"--env={name}={value}" for name, value in dict(environment).items()]
        flags += [f"--volume={volume}" for volume in (*self._volumes, *volumes)]
        if any(":/etc/hosts" in volume for volume in volumes):
            flags.append("--no-hosts")  # or buildah's own file may hide it
        container = buildah("from", "--pull-never", self._name)
        return [*BUILDAH, "run", *flags, container, "--", *map(str, words)]


def built(name, *arguments, file="Dockerfile", base="base", volumes=()):
    flags = [f"--build-arg={each}" for each in (f"BASE=localhost/{base}", *arguments)]
    flags += [f"--file={ROOT}/docker/{file}", f"--tag={name}", *pip_access()]
    flags += [f"--volume={volume}" for volume in volumes]
    # Only Docker's format keeps a health check.
    print(buildah("build", "--format=docker", "--pull-never", *flags, ROOT))
    return Image(name, volumes)


@pytest.fixture(scope="session")
def build():
    shutil.rmtree(STORAGE, ignore_errors=True)
    STORAGE.mkdir()
    try:
        base = buildah("from", "scratch")
        buildah("add", base, TOOLS / "base", "/")
        buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", base)
        buildah("commit", "--rm", base, "localhost/base")
        yield built
    finally:
        buildah("rm", "--all")
        subprocess.run(["umount", STORAGE / "root/overlay"], capture_output=True)
        shutil.rmtree(STORAGE)


@pytest.fixture(scope="session")
def image(build):
    return build("services")


@pytest.fixture(scope="session")
def pip_base(build):
    """It is laid out as vllm/vllm-openai is: root, with pip and packages in the system's Python."""
    base, site = buildah("from", "--pull-never", "base"), "/usr/local/lib/python3.11/dist-packages"
    script = f"""rm /usr/lib/python3.11/EXTERNALLY-MANAGED && mkdir -p {site} &&
        python3 -m zipfile -e /usr/share/python-wheels/pip-*.whl {site} &&
        echo /opt/vllm > {site}/vllm.pth"""
    buildah("run", base, "--", "sh", "-c", script)
    buildah("config", '--entrypoint=["vllm", "serve"]', "--workingdir=/vllm-workspace", base)
    buildah("commit", "--rm", base, "localhost/vllm-base")
    return "vllm-base"


@pytest.fixture(scope="session")
def vllm_image(build, pip_base):
    """vLLM's 7 GB are mounted, to spare the copies that a layer would take."""
    volumes = [f"{TOOLS}/vllm:/opt/vllm:ro"]
    return build("vllm", file="Dockerfile.vllm", base=pip_base, volumes=volumes)
