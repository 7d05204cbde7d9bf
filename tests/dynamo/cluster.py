"""Dynamo's real front end and our workers, as processes on loopback that meet in a folder."""

import base64
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import openai

from tests.support.chats import ask
from tests.support.fronts import with_data_urls
from tests.support.services import ROOT, eventually

MAIN = [sys.executable, "-c", "from mmhandoff.cli.main import main; main()"]
ON_LOOPBACK = {
    f"DYN_{name}_HOST": "127.0.0.1"
    for name in ("HTTP", "SYSTEM", "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE")
}


class Node(subprocess.Popen):
    def __init__(self, command, log, environment):
        self._log = log
        with log.open("w") as output:
            super().__init__(command, stdout=output, stderr=output, env=environment, cwd=ROOT)

    @property
    def log(self):
        return self._log.read_text()

    async def says(self, text):
        await eventually(lambda: text in self.log or self.poll() is not None, 120)
        assert text in self.log

    def __exit__(self, *_):
        self.kill()
        self.wait()
        print(f"--- {self._log.name}\n{self.log[-3000:]}")  # shown if the test has failed


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._count = 0
        self.discovery = {
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.openai = openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{self._port}/v1", api_key="none", max_retries=0, timeout=120
        )

    def start(self, command, **environment):
        self._count += 1
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("DYN_")}
        own = {"HOME": str(self.folder), "HF_HUB_OFFLINE": "1", "DYN_LOG": "warn"}
        log = self.folder / f"{self._count}.log"
        return Node(command, log, inherited | own | self.discovery | environment)

    def front_end(self):
        command = [sys.executable, "-m", "dynamo.frontend", f"--http-port={self._port}"]
        return self.start(command, **ON_LOOPBACK)

    def worker(self, role, *flags, **environment):
        """No variable keeps it on loopback: that is its own default."""
        return self.start([*MAIN, "dynamo", role, *flags], **environment)

    @asynccontextmanager
    async def serving(self, model, addresses, *flags, **environment):
        """A worker of each kind, for running services. The flags are the generate worker's."""
        given = addresses["encoder"]
        encoders = [f"--encoder={each}" for each in ([given] if isinstance(given, str) else given)]
        name, prefill = f"--model-name={model}", f"--prefill={addresses['prefill']}"
        with (
            self.worker("encode", name, *encoders) as encode,
            self.worker("generate", name, prefill, *flags, **environment) as generate,
        ):
            for worker in (encode, generate):
                await worker.says(f"serving {model}")
            await self.until_it_answers(model, ask("Hello"))
            yield

    async def chat(self, model, request, **more):
        """`request` is as for the SDK. Its files are sent as data URLs."""
        fields = {name: value for name, value in request.items() if name != "messages"}
        return await self.openai.chat.completions.create(
            model=model, messages=with_data_urls(request["messages"]), extra_body=fields, **more
        )

    async def until_it_answers(self, model, request):
        async def answers():
            try:
                return await self.chat(model, request)
            except openai.APIError:
                return False

        await eventually(answers, 120)


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
