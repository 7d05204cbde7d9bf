"""The compose file and the manifests, as their validators read them."""

import json
import subprocess
from collections import defaultdict

import yaml

from tests.support.services import ROOT

TOOLS = ROOT / "build/images"
COMPOSE = ROOT / "docker/compose.yaml"
MANIFESTS = ROOT / "docker/kubernetes.yaml"
KUSTOMIZE = ROOT / "docker/kustomize"
CLUSTER = TOOLS / "cluster/bin"


def validate_compose(path):
    command = [TOOLS / "compose/bin/docker-compose", "-f", path, "config", "--format=json"]
    return subprocess.run(command, capture_output=True, text=True)


def validate_manifests(path):
    command = [TOOLS / "kubernetes/bin/kubernetes-validate", "--strict", path]
    return subprocess.run(command, capture_output=True, text=True)


def compose():
    return json.loads(validate_compose(COMPOSE).stdout)


def manifests():
    return {each["kind"]: each for each in yaml.safe_load_all(MANIFESTS.read_text())}


def pod():
    return manifests()["StatefulSet"]["spec"]["template"]["spec"]


def rendered(overlay):
    return subprocess.check_output(
        [CLUSTER / "kubectl", "kustomize", KUSTOMIZE / overlay], text=True
    )


def split(overlay="autoscaled"):
    """By kind, and then by name less "mmhandoff-"."""
    found = defaultdict(dict)
    for each in yaml.safe_load_all(rendered(overlay)):
        found[each["kind"]][each["metadata"]["name"].removeprefix("mmhandoff-")] = each
    return dict(found)


def adapter_rules():
    """By the name of the metric that each gives the autoscaler."""
    values = yaml.safe_load((KUSTOMIZE / "autoscaled/adapter-values.yaml").read_text())
    return {rule["name"]["as"]: rule for rule in values["rules"]["custom"]}


def flag(container, name):
    [value] = [word.split("=")[1] for word in container["args"] if word.startswith(f"--{name}=")]
    return value
