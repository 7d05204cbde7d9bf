"""Starts a Deployment's container from its image as a kubelet would, at an address of 127.0.0.x."""

import os
import re
import shutil
from contextlib import ExitStack, suppress

import psutil

from tests.images import files
from tests.support.services import Process, free_address

USER = 10001
SECRETS = {"mmhandoff-token": {"token": "for-encoders"}, "mmhandoff-api-key": {"key": "for-vllm"}}


def owned(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder, *folder.iterdir()):
        os.chown(path, USER, USER)
    return folder


def commands_in(container):
    children = psutil.Process(container.process.pid).children(recursive=True)
    return [child for child in children if child.name() == "mmhandoff"]


class Pods(ExitStack):
    """Each has volumes of its own. A hosts file stands in for the cluster's DNS."""

    def __init__(self, folder, model, **settings):
        super().__init__()
        self.objects, self._folder = files.split(), folder
        self._model = owned(shutil.copytree(model, folder / "model"))
        self._settings = settings | {"MODEL": "/opt/model"}
        self._ports = {}
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (folder / "hosts").touch()
        self.publish()

    def publish(self, *encoders):
        """The headless Service's records."""
        name = self.objects["Service"]["encoder"]["metadata"]["name"]
        lines = ["127.0.0.1 localhost", *(f"{ip} {name}" for ip in encoders)]
        # In one write of a fixed size, so that no lookup finds the file empty.
        with (self._folder / "hosts").open("r+") as hosts:
            hosts.write("\n".join(lines).ljust(1024, "\n"))

    def address(self, name, ip, port_name):
        [port] = [each for each in self._container(name)["ports"] if each["name"] == port_name]
        return f"{ip}:{self._ports[str(port['containerPort'])]}"

    def start(self, name, image, ip, *flags, **environment):
        container = self._container(name)
        [source] = container["envFrom"]
        settings = self.objects["ConfigMap"][
            source["configMapRef"]["name"].removeprefix("mmhandoff-")
        ]
        variables = settings["data"] | self._settings
        variables |= {each["name"]: _value(each, ip) for each in container["env"]}
        words = [
            re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word)
            for word in container["args"]
        ]
        words = [*image.config["Entrypoint"], *(self._moved(word, ip) for word in words), *flags]
        variables = {key: self._moved(value, ip) for key, value in variables.items()}
        command = image.command(words, variables | environment, self._volumes(name, ip))
        running = self.enter_context(Process(command))
        # buildah passes no signal on.
        self.callback(lambda: running.process.poll() is None and _kill(running))
        return running

    def _pod(self, name):
        return self.objects["Deployment"][name]["spec"]["template"]["spec"]

    def _container(self, name):
        [container] = self._pod(name)["containers"]
        for each in container["ports"]:
            self._ports.setdefault(str(each["containerPort"]), free_address().split(":")[1])
        return container

    def _moved(self, word, ip):
        word = re.sub(r"(?<=[:=])\d+$", lambda found: self._ports.get(found[0], found[0]), word)
        return re.sub(r"\b0\.0\.0\.0", ip, word)

    def _volumes(self, name, ip):
        volumes = [f"{self._model}:/opt/model:ro"]
        volumes += [f"{self._folder / each}:/etc/{each}:ro" for each in ("hosts", "nsswitch.conf")]
        declared = {each["name"]: each for each in self._pod(name)["volumes"]}
        for mount in self._container(name)["volumeMounts"]:
            folder = owned(self._folder / ip / mount["name"])
            if secret := declared[mount["name"]].get("secret"):
                for key, value in SECRETS[secret["secretName"]].items():
                    (folder / key).write_text(value)
            volumes.append(f"{folder}:{mount['mountPath']}")
        return volumes


def _value(variable, ip):
    match variable:
        case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
            return ip
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return SECRETS[name][key]
    return variable["value"]


def _kill(running):
    for child in psutil.Process(running.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
