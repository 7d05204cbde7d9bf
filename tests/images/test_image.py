"""The image, run with the arguments and variables that the compose file and the manifests give."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mmhandoff.client import Client
from tests.images import files as deployed
from tests.images.pods import USER, commands_in, owned
from tests.support.oracle import differences
from tests.support.services import Process

pytestmark = pytest.mark.timeout(3600)  # the first test waits for the build


def from_compose():
    services = deployed.compose()["services"]
    return {name: (each["command"], each["environment"]) for name, each in services.items()}


def from_manifests():
    shared = deployed.manifests()["ConfigMap"]["data"]
    return {
        each["name"]: (each["args"], shared | {one["name"]: one["value"] for one in each["env"]})
        for each in deployed.pod()["containers"]
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("source", [from_compose, from_manifests])
def test_it_answers_by_shared_memory_without_root_and_reports_its_health(
    image, qwen, files, tmp_path, source
):
    ports = {"50051": free_port(), "50052": free_port()}

    def on_loopback(word):
        return re.sub(r"[\w.]+:(5005\d)", lambda found: f"127.0.0.1:{ports[found[1]]}", word)

    model, rows = owned(shutil.copytree(qwen.folder, tmp_path / "model")), owned(tmp_path / "rows")
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret/token").write_text("secret")
    with ExitStack() as stack:
        services, checks = {}, []
        for name, (arguments, environment) in source().items():
            environment = environment | {
                "MMHANDOFF_MODEL": "/models",
                "MMHANDOFF_METRICS_LISTEN": f"127.0.0.1:{free_port()}",
                "MMHANDOFF_INLINE_BYTES": "0",
            }
            volumes = [
                f"{model}:/models:ro",
                f"{rows}:{environment.get('MMHANDOFF_SHM_DIR', '/dev/shm')}",
                f"{owned(tmp_path / 'secret')}:/etc/mmhandoff:ro",
            ]
            checks.append(image.command(image.config["Healthcheck"]["Test"][1:], environment))
            early = subprocess.run(checks[-1], capture_output=True, text=True)
            assert (early.returncode, "refused" in early.stderr) == (1, True), early.stderr
            words = [*image.config["Entrypoint"], *map(on_loopback, arguments)]
            services[name] = stack.enter_context(
                Process(image.command(words, environment, volumes))
            )
        addresses = {name: service.address for name, service in services.items()}

        with Client(**addresses, token="secret") as client:
            answer = client.chat(files.mixed()).result()
        assert differences(answer, qwen.oracle.answer(files.mixed())) == []
        assert answer.timings["transport"] == "shared_memory"

        for check in checks:
            subprocess.run(check, check=True)
        for address in addresses.values():  # as the kubelet asks, with no token
            with grpc.insecure_channel(address) as channel:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert reply.status == reply.SERVING
        inside = [each for service in services.values() for each in commands_in(service)]
        assert [set(each.uids()) for each in inside] == [{USER}, {USER}]

        for each in inside:
            each.terminate()
        assert [service.process.wait(60) for service in services.values()] == [0, 0]
    assert list(rows.iterdir()) == []


def test_it_holds_neither_pips_settings_nor_files_that_the_package_does_not_need(image):
    script = "ls -A /usr/src/mmhandoff; cat /etc/pip.conf 2>/dev/null; true"
    listing = subprocess.check_output(image.command(["sh", "-c", script]), text=True)
    assert set(listing.split()) == {
        *("proto", "client", "adapters", "server", "docker"),
        *("pyproject.toml", "constraints.txt", "README.md", "LICENSE"),
    }


def test_the_dynamo_extra_alone_makes_an_image_whose_worker_serves(build, rig):
    small = build("workers", "EXTRAS=dynamo", "CONSTRAINTS=")
    assert "torch" not in subprocess.check_output(small.command(["pip", "list"]), text=True)
    discovery = {"DYN_DISCOVERY_BACKEND": "file", "DYN_EVENT_PLANE": "zmq"}
    with rig.process("encoder") as sidecar:
        words = ["mmhandoff", "dynamo", "encode", f"--encoder={sidecar.address}", "--model-name=m"]
        with Process(small.command(words, discovery)) as worker:
            assert worker.process.stdout.readline() == "serving m\n"
            [inside] = commands_in(worker)
            inside.terminate()
            assert worker.process.wait(60) == 0


def test_the_vllm_image_adds_the_plug_in_and_leaves_the_bases_packages_alone(vllm_image):
    def output(*words):
        return set(subprocess.check_output(vllm_image.command(words), text=True).split())

    before = output("cat", "/usr/src/base-packages.txt")
    after = output("python3", "-m", "pip", "list", "--format=freeze")
    assert "vllm==0.35.0" in before
    assert before < after
    script = (
        "import importlib.metadata as m; print(*m.entry_points(group='vllm.general_plugins').names)"
    )
    assert "mmhandoff" in output("python3", "-c", script)


def test_the_vllm_recipe_refuses_a_base_that_has_no_vllm(build, pip_base, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        build("lacking", file="Dockerfile.vllm", base=pip_base)
    assert "No matching distribution found for vllm" in capfd.readouterr().err
